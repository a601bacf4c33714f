"""Choosing the triage command that fits a red test."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mlassay.backends.interface import Backend
from mlassay.cases.case import Case
from mlassay.config.configs import Config
from mlassay.machine.facts import bundle_root
from mlassay.options import is_given
from mlassay.pipeline.options import DIRECTORY_OPTIONS, RunOptions
from mlassay.pipeline.outcomes import list_for
from mlassay.records import Failure, FailureKind, Stage
from mlassay.storage.files import portable

_LARGEST_OPERATOR_SOURCE = 2048
"""In bytes. A smaller MLIR file is small enough for a bug report without cutting."""


def triage_command(
    failure: Failure, case: Case, config: Config, backend: Backend, options: RunOptions
) -> str:
    if failure.kind is FailureKind.MACHINE and not config.own:
        return command_for("doctor", None, config, RunOptions(toolchains=options.toolchains))
    if failure.kind is FailureKind.GOLDEN and failure.stage is not Stage.COMPARE:
        return command_for("kernels", name_of(case), config, options)
    if list_for(failure) is None:
        return ""  # The message says what to mend.
    if failure.second_call:  # A search of the layers would look at first calls.
        options = replace(options, repeat=max(options.repeat, 2))
    elif has_layers(case, backend):
        return command_for("bisect layers", name_of(case), config, options)
    if type(backend).reproduce is Backend.reproduce:
        return ""  # A plug-in's back end, which writes no reproducers.
    return command_for("repro", name_of(case), config, options)


def form_compiled(case: Case, backend: Backend) -> Literal["MLIR", "ONNX"]:
    """A case may have both forms. A stack that reads MLIR prefers it."""
    return "MLIR" if backend.accepts(replace(case, onnx=None, onnx_calls=())) else "ONNX"


def has_layers(case: Case, backend: Backend) -> bool:
    """Tell whether the case may be more than one operation, and can be cut."""
    if case.suite.settings.generator or case.layer:
        return False
    if form_compiled(case, backend) == "ONNX":
        return bool(case.onnx and case.input_specs)
    source = case.folder / case.modules[-1]
    downloaded = case.modules[-1] in case.remote_files or not source.is_file()
    return downloaded or source.stat().st_size > _LARGEST_OPERATOR_SOURCE


def command_for(verb: str, subject: str | None, config: Config, options: RunOptions) -> str:
    """Spell an mlassay command with the options that can decide a test's outcome."""
    given: dict[str, object] = {}
    if not config.own:
        given["--config-files"] = name_of_config(config)
    for name, option in DIRECTORY_OPTIONS.items():
        given[option.flag] = getattr(options.directories, name)
    for flag, value in options.toolchains.options.items():
        given[flag] = portable(value) if isinstance(value, Path) else value
    if options.timeout is not None:
        given["--timeout"] = f"{options.timeout:g}"
    if options.repeat > 1:
        given["--repeat"] = options.repeat
    given["--skip-all-runs"] = options.skip_all_runs

    words = []
    if subject:
        words.append(f"./{subject}" if subject.startswith("-") else subject)
    for flag, value in given.items():
        if value is True:
            words.append(flag)
        elif isinstance(value, list):  # Each may begin with a dash.
            words += [f"{flag}={one}" for one in value]
        elif is_given(value):
            words += [flag, str(value)]
    variables = config.own.variables if config.own else {}
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "mlassay", verb, shlex.join(words)])


def name_of_config(config: Config) -> str:
    bundled = config.path.parent == bundle_root() / "configs"
    return config.path.stem if bundled else portable(config.path)


def name_of(case: Case) -> str:
    bundled = case.suite.settings.generator or case.folder.is_relative_to(bundle_root() / "suites")
    name = case.name if bundled and not case.row else portable(case.place)
    return f"{name}/{case.variant}" if case.variant else name
