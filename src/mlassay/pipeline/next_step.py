"""Choosing the triage command that fits a red test."""

import shlex
from dataclasses import replace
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
"""In bytes. A smaller MLIR file is a bug report's size already."""


def triage_command(
    failure: Failure, case: Case, config: Config, backend: Backend, options: RunOptions
) -> str:
    if failure.kind is FailureKind.MACHINE and not config.own:
        return command_for("doctor", None, config, RunOptions(toolchains=options.toolchains))
    if failure.kind is FailureKind.GOLDEN and failure.stage is not Stage.COMPARE:
        return command_for("kernels", name_of(case), config, options)
    if list_for(failure) is None:
        return ""  # The message says what to mend.
    verb = "bisect layers" if has_layers(case, backend) else "repro"
    return command_for(verb, name_of(case), config, options)


def form_compiled(case: Case, backend: Backend) -> Literal["MLIR", "ONNX"]:
    """A case may have both forms. A stack that reads MLIR prefers it."""
    return "MLIR" if backend.accepts(replace(case, onnx=None)) else "ONNX"


def has_layers(case: Case, backend: Backend) -> bool:
    """Tell whether the case may be more than one operation, and can be cut."""
    if case.suite.settings.generator:
        return False
    if form_compiled(case, backend) == "ONNX":
        return bool(case.input_specs)
    source = case.folder / case.modules[-1]
    downloaded = case.modules[-1] in case.remote_files or not source.is_file()
    return downloaded or source.stat().st_size > _LARGEST_OPERATOR_SOURCE


def command_for(verb: str, subject: str | None, config: Config, options: RunOptions) -> str:
    """Spell an mlassay command with the options that can decide a test's outcome."""
    given = {
        "--config-files": None if config.own else name_of_config(config),
        **{o.flag: getattr(options.directories, key) for key, o in DIRECTORY_OPTIONS.items()},
        **options.toolchains.options,
        "--timeout": options.timeout is not None and f"{options.timeout:g}",
        "--repeat": options.repeat > 1 and options.repeat,
        "--skip-all-runs": options.skip_all_runs,
    }
    words = [f"./{subject}" if subject.startswith("-") else subject] if subject else []
    for flag, value in given.items():
        if is_given(value):
            words += [flag] if value is True else [flag, str(value)]
    variables = config.own.variables if config.own else {}
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "mlassay", verb, shlex.join(words)])


def name_of_config(config: Config) -> str:
    bundled = config.path.parent == bundle_root() / "configs"
    return config.path.stem if bundled else portable(config.path)


def name_of(case: Case) -> str:
    bundled = case.suite.settings.generator or case.folder.is_relative_to(bundle_root() / "suites")
    return "/".join(filter(None, [case.name if bundled else portable(case.folder), case.variant]))
