"""Choosing the triage command that fits a red test."""

import shlex
from dataclasses import replace

from mlassay.backends.interface import Backend
from mlassay.pipeline.options import DIRECTORY_OPTIONS, RunOptions
from mlassay.pipeline.outcomes import list_for
from mlassay.records import Failure, FailureKind, Stage
from mlassay.spec.cases import Case
from mlassay.spec.config import Config
from mlassay.system.files import portable
from mlassay.system.machine import bundle_root

_BLOCKS = "suites/sdxl/blocks"


def triage_command(
    failure: Failure, case: Case, config: Config, backend: Backend, options: RunOptions
) -> str:
    if failure.kind is FailureKind.MACHINE and not config.own:
        return command_for("doctor", None, config, RunOptions(toolchains=options.toolchains))
    if failure.kind is FailureKind.GOLDEN and failure.stage is not Stage.COMPARE:
        return command_for("kernels", _name_of(case), config, options)
    if list_for(failure) is None:
        return ""  # The message says what to mend.
    read_as_onnx = not backend.accepts(replace(case, onnx=None))
    if not read_as_onnx and "unet" in case.folder.name.lower() and not config.own:
        blocks = portable(bundle_root() / _BLOCKS)
        return f"{command_for('run', blocks, config, options)} --ignore-xfails"
    # A generated case is a single operator already, and every piece that hangs costs a timeout.
    divisible = read_as_onnx and case.input_specs and not case.suite.settings.generator
    verb = "bisect layers" if divisible and failure.kind is not FailureKind.TIMEOUT else "repro"
    return command_for(verb, _name_of(case), config, options)


def command_for(verb: str, subject: str | None, config: Config, options: RunOptions) -> str:
    """Spell an mlassay command with the options that can decide a test's outcome."""
    bundled = config.path.parent == bundle_root() / "configs"
    name = config.path.stem if bundled else portable(config.path)
    given = {
        "--config-files": None if config.own else name,
        **{o.flag: getattr(options.directories, key) for key, o in DIRECTORY_OPTIONS.items()},
        **options.toolchains.options,
        "--timeout": options.timeout and f"{options.timeout:g}",
        "--repeat": options.repeat > 1 and options.repeat,
        "--skip-all-runs": options.skip_all_runs,
    }
    words = [f"./{subject}" if subject.startswith("-") else subject] if subject else []
    for flag, value in given.items():
        if value:
            words += [flag] if value is True else [flag, str(value)]
    variables = config.own.variables if config.own else {}
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "mlassay", verb, shlex.join(words)])


def _name_of(case: Case) -> str:
    bundled = case.suite.settings.generator or case.folder.is_relative_to(bundle_root() / "suites")
    return "/".join(filter(None, [case.name if bundled else portable(case.folder), case.variant]))
