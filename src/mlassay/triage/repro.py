"""Writing a folder that shows a failure to the stack's developers, who do not have mlassay."""

import json
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlassay.backends.faults import common_fault
from mlassay.backends.interface import IR_FOLDER, OUTPUT_FOLDER, Reproducer
from mlassay.cases.stored_outputs import block_sums_file, element_bounds_file
from mlassay.config.configs import Config
from mlassay.errors import UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import bit_width, is_integer
from mlassay.pipeline.stages import Attempt
from mlassay.process.running import Command, Completed
from mlassay.records import FailureKind, Record, Stage
from mlassay.storage.redaction import redact, without_secrets
from mlassay.triage.trials import (
    Trials,
    describe,
    failure_to_explain,
    raise_on_harness_error,
    says_mostly,
)

SCRIPT_FILE = "repro.sh"
DRIVER_FILE = "driver.sh"
REPORT_FILE = "report.md"
_NOT_RUN = 125
_COMPARER = Path(__file__).parent / "templates/compare.py"
_SIGNAL = re.compile(r"\(SIG\w+\)")
_HEAD = f"""\
#!/bin/sh
# Stops at the step that fails. report.md says what to install. PYTHON names the Python to use.
set -e
not_run() {{  # Exits as 'git bisect run' expects of a test that cannot be tried.
  echo "Not run: $1. See report.md." >&2
  exit {_NOT_RUN}
}}
require() {{  # Takes a package, and then the command that starts a Python.
  package=$1; shift
  "$@" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$package'))" ||
    not_run "$* lacks the package $package; install it, or set PYTHON to a Python that has it"
}}
PYTHON=$("${{PYTHON:-python3}}" -c 'import sys; print(sys.executable)') || not_run "no Python"
PATH=$PATH:$(dirname "$PYTHON")
cd "$(dirname "$0")"
export PYTHONDONTWRITEBYTECODE=1
rm -rf {OUTPUT_FOLDER}
mkdir {OUTPUT_FOLDER}"""


@dataclass(frozen=True)
class Reproduction:
    """A reproducer that has been tried: all that its bug report says."""

    record: Record
    reproducer: Reproducer
    script_run: Completed
    confirmed: bool
    """The script failed as the test did."""
    weight_digests: dict[str, str]
    """The SHA-256 of each of the reproducer's large weights."""


def write_reproducer(
    trials: Trials,
    config: Config,
    folder: Path,
    render: Callable[[Reproduction], str],
    *,
    dump_ir: bool = False,
) -> Reproduction:
    """`render` gives the text of the bug report. The folder appears whole or not at all."""
    target = trials.first_target(config)
    record, attempt = target.test_with_attempt(trials.case)
    failure = failure_to_explain(raise_on_harness_error(record))
    if failure.kind is FailureKind.GOLDEN:
        raise UnfitError(
            f"no tool fails on {record.name}: {failure.cause}.\n{failure.details}\n"
            "'mlassay bisect releases' and 'mlassay kernels' find what changed."
        )
    assert attempt is not None
    trials.say(f"{record.name}: {describe(record)}")
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    reproducer = Reproducer(draft, dump_ir, failure.stage)
    try:
        target.backend.reproduce(attempt.job, reproducer, attempt.invocation)
        if attempt.invocation:
            _add_checks(reproducer, attempt.invocation.references)
        for image in map(Path, record.images):
            reproducer.add(image, f"images/{image.name}")
        if reproducer.requirements:
            (draft / "requirements.txt").write_text("\n".join(reproducer.requirements) + "\n")
        _repeat_runs(reproducer, record.repeat)
        seconds = target.seconds_allowed(trials.case)
        if seconds and failure.kind is not FailureKind.TIMEOUT:
            seconds *= record.repeat
        done = _try_script(reproducer, _write_script(reproducer, record), attempt, seconds)
        if driver := reproducer.with_driver:
            script = _write_script(driver, record, DRIVER_FILE)
            ended = _try_script(driver, script, attempt, seconds)
            if not _fails_alike(ended, record, own_comparison=True):
                reproducer.with_driver = None
                script.unlink()
        digest = trials.workspace.cache.file_digest
        digests = {name: digest(path) for name, path in reproducer.large_weights.items()}
        tried = Reproduction(record, reproducer, done, _fails_alike(done, record), digests)
        (draft / REPORT_FILE).write_text(redact(render(tried)), encoding="utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return tried


def _add_checks(reproducer: Reproducer, references: Sequence[Reference | None]) -> None:
    """The vendors' own comparisons pass a NaN, or know neither L2 limits nor samples."""
    checks = []
    for index, (result, reference) in enumerate(zip(reproducer.results, references, strict=False)):
        if result and reference:
            whole = reference.unfolded()
            file = f"references/output_{index}.npy"
            (reproducer.folder / file).parent.mkdir(exist_ok=True)
            np.save(reproducer.folder / file, _widened(whole))
            places = {"result": result, "reference": file, "by_element": None, "block_sums": None}
            for key, file_of in (
                ("by_element", element_bounds_file),
                ("block_sums", block_sums_file),
            ):
                if content := file_of(whole):
                    places[key] = name = f"references/output_{index}.{key}.npz"
                    (reproducer.folder / name).write_bytes(content)
            checks.append(_check(reference) | places)
    if checks:
        (reproducer.folder / "checks.json").write_text(json.dumps(checks, indent=1) + "\n")
        reproducer.commands.append(
            (Stage.COMPARE, f'"$PYTHON" {reproducer.add(_COMPARER, _COMPARER.name)}')
        )
        reproducer.requirements += ["numpy", "ml_dtypes"]
        reproducer.preamble.append('require numpy "$PYTHON"')
        if not all(hasattr(np, str(check["dtype"])) for check in checks):
            reproducer.preamble.append('require ml_dtypes "$PYTHON"')


def _repeat_runs(reproducer: Reproducer, repeat: int) -> None:
    """Check each run, as the test did: any one of them may be the wrong one."""
    commands = list(dict.fromkeys(reproducer.commands))  # A worker's requests list every run.
    each_run = [(stage, line) for stage, line in commands if stage in (Stage.RUN, Stage.COMPARE)]
    if repeat > 1 and each_run:
        commands = [command for command in commands if command not in each_run]
        body = "\n".join(f"echo '== {stage}'\n{line}" for stage, line in each_run)
        commands.append((Stage.RUN, f"for run in $(seq {repeat}); do\n{body}\ndone"))
    reproducer.commands = commands


def environment_lines(record: Record) -> list[str]:
    """Spell the test's environment for a shell. Secrets are left to whoever runs the script."""
    environment = record.inherited_environment | record.environment
    public = without_secrets(environment)
    lines = [f"export {name}={shlex.quote(value)}" for name, value in public.items()]
    if secrets := [name for name in environment if name not in public]:
        lines.append(f"# The test also had credentials in {', '.join(secrets)}.")
    return lines


def _write_script(reproducer: Reproducer, record: Record, file: str = SCRIPT_FILE) -> Path:
    """It first checks what it needs, so that a missing package is not taken for the failure."""
    lines = [_HEAD]
    if reproducer.dump_ir:
        lines.append(f"mkdir -p {IR_FOLDER}")
    lines += environment_lines(record)
    lines += reproducer.preamble
    for tool in sorted(reproducer.tools):
        missing = shlex.quote(f"{tool} is not installed")
        lines.append(f"command -v {shlex.quote(tool)} >/dev/null || not_run {missing}")
    for name, origin in reproducer.large_weights.items():
        here, there = shlex.quote(name), shlex.quote(str(origin))
        missing = shlex.quote(f"{name} is missing")
        lines.append(f"[ -e {here} ] || cp --reflink=auto {there} {here} || not_run {missing}")
    lines += [f"\necho '== {stage}'\n{command}" for stage, command in reproducer.commands]
    script = reproducer.folder / file
    script.write_text(redact("\n".join(lines)) + "\n")
    script.chmod(0o755)
    return script


def _try_script(
    reproducer: Reproducer, file: Path, attempt: Attempt, seconds: float | None
) -> Completed:
    """Run it with the tools, the Python and the device that the test had."""
    runs = any(stage is Stage.RUN for stage, _ in reproducer.commands)
    folders = [*map(str, reproducer.tool_folders), str(Path(sys.executable).parent)]
    environment = {
        **attempt.backend.config.settings.environment,  # For the secrets that the script lacks.
        "PATH": os.pathsep.join([*folders, os.environ["PATH"]]),
        "PYTHON": sys.executable,
    }
    script = Command(["sh", str(file)], None, environment)
    done = attempt.run_script(script, seconds, on_device=runs)
    shutil.rmtree(reproducer.folder / OUTPUT_FOLDER, ignore_errors=True)
    for name in reproducer.large_weights:
        (reproducer.folder / name).unlink(missing_ok=True)
    return done


def _fails_alike(done: Completed, record: Record, *, own_comparison: bool = False) -> bool:
    """Tell whether the script stopped in the same stage, and in the same manner.

    With `own_comparison` the stack's tool judges the numbers, and words that in its own way.
    """
    failure = failure_to_explain(record)
    begun = re.findall(r"^== (\w+)$", done.stdout, re.MULTILINE)
    stage = Stage.COMPILE if failure.stage is Stage.QUANTIZE else failure.stage
    if not done.exit_code or begun[-1:] != [stage]:
        return False
    if failure.kind is FailureKind.DIAGNOSTIC:
        return says_mostly(done.stderr, failure.cause)
    if failure.kind is FailureKind.WRONG_OUTPUT:
        # Results that vary from run to run show in the script as one run that is wrong.
        varies = record.repeat > 1 and re.search(r": (wrong|NaN) ", done.stdout)
        return own_comparison or bool(varies) or f": {failure.cause}" in done.stdout
    kind, cause = common_fault("", done) or (FailureKind.CRASH, "")
    return kind is failure.kind and _SIGNAL.findall(cause) == _SIGNAL.findall(failure.cause)


def _check(reference: Reference) -> dict[str, object]:
    return {
        "name": reference.name,
        "shape": reference.shape,
        "dtype": reference.dtype.name,
        "bits": bit_width(reference.dtype),
        "integer": is_integer(reference.dtype),
        "untyped": reference.untyped,
        "sample_step": reference.sample_step,
        "copies": math.prod(reference.shape) / reference.values.size if reference.repeats else 1,
        **reference.tolerance.model_dump(),
    }


def _widened(reference: Reference) -> np.ndarray:
    values = reference.values
    if is_integer(reference.dtype):
        return values if values.dtype.isbuiltin == 1 else values.astype(np.int8)
    return values if values.itemsize >= 4 else values.astype(np.float32)
