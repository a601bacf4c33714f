"""A reproducer's script and checks: writing them, and trying them."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mlassay.backends.faults import common_fault
from mlassay.backends.interface import IR_FOLDER, OUTPUT_FOLDER, Reproducer
from mlassay.cases.stored_outputs import element_bounds_file
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import bit_width, is_integer
from mlassay.process.running import Command, Completed
from mlassay.records import Failure, FailureKind, Stage

SCRIPT_FILE = "repro.sh"
_COMPARER = Path(__file__).parent / "templates/compare.py"
_SIGNAL = re.compile(r"\(SIG\w+\)")
_HEAD = f"""\
#!/bin/sh
# Stops at the step that fails. report.md says what to install.
set -e
cd "$(dirname "$0")"
PYTHON=${{PYTHON:-$(python3 -c 'import sys; print(sys.executable)')}}
export PYTHONDONTWRITEBYTECODE=1
rm -rf {OUTPUT_FOLDER}
mkdir {OUTPUT_FOLDER}"""


def add_checks(reproducer: Reproducer, references: Sequence[Reference | None]) -> None:
    """The vendors' own comparisons pass a NaN, or know neither L2 limits nor samples."""
    checks = []
    for index, (result, reference) in enumerate(zip(reproducer.results, references, strict=False)):
        if result and reference:
            file = f"references/output_{index}.npy"
            (reproducer.folder / file).parent.mkdir(exist_ok=True)
            np.save(reproducer.folder / file, _widened(reference))
            places = {"result": result, "reference": file, "by_element": None}
            if bounds := element_bounds_file(reference):
                places["by_element"] = name = f"references/output_{index}.npz"
                (reproducer.folder / name).write_bytes(bounds)
            checks.append(_check(reference) | places)
    if checks:
        (reproducer.folder / "checks.json").write_text(json.dumps(checks, indent=1) + "\n")
        reproducer.commands.append(
            (Stage.COMPARE, f'"$PYTHON" {reproducer.add(_COMPARER, _COMPARER.name)}')
        )
        reproducer.requirements += ["numpy", "ml_dtypes"]


def write_script(reproducer: Reproducer, environment: Mapping[str, str]) -> None:
    parts = [_HEAD, *([f"mkdir -p {IR_FOLDER}"] if reproducer.dump_ir else [])]
    parts += [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    for name, origin in reproducer.large_weights.items():
        here, there = shlex.quote(name), shlex.quote(str(origin))
        parts.append(f"[ -e {here} ] || cp --reflink=auto {there} {here}  # See report.md.")
    parts += reproducer.preamble
    parts += [f"\necho '== {stage}'\n{command}" for stage, command in reproducer.commands]
    script = reproducer.folder / SCRIPT_FILE
    script.write_text("\n".join(parts) + "\n")
    script.chmod(0o755)


def script_command(reproducer: Reproducer) -> Command:
    """Return the script with the tools under test first on its PATH."""
    folders = [
        *map(str, reproducer.tool_folders),
        str(Path(sys.executable).parent),
        os.environ["PATH"],
    ]
    environment = {"PATH": os.pathsep.join(folders), "PYTHON": sys.executable}
    return Command(["sh", str(reproducer.folder / SCRIPT_FILE)], None, environment)


def remove_products(reproducer: Reproducer) -> None:
    shutil.rmtree(reproducer.folder / OUTPUT_FOLDER, ignore_errors=True)
    for name in reproducer.large_weights:
        (reproducer.folder / name).unlink(missing_ok=True)


def fails_alike(done: Completed, failure: Failure) -> bool:
    """Tell whether the script stopped in the same stage, and in the same manner."""
    begun = re.findall(r"^== (\w+)$", done.stdout, re.MULTILINE)
    stage = Stage.COMPILE if failure.stage is Stage.QUANTIZE else failure.stage
    if not done.exit_code or begun[-1:] != [stage]:
        return False
    if failure.kind is FailureKind.DIAGNOSTIC:
        # A cause has lost its particulars and gained the tool's name, so not every word is there.
        words = re.findall(r"\w{3,}", failure.cause)
        return 2 * sum(word in done.stderr for word in words) >= len(words)
    if failure.kind is FailureKind.WRONG_OUTPUT:
        return f": {failure.cause}" in done.stdout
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
        **reference.tolerance.model_dump(),
    }


def _widened(reference: Reference) -> np.ndarray:
    values = reference.values
    if is_integer(reference.dtype):
        return values if values.dtype.isbuiltin == 1 else values.astype(np.int8)
    return values if values.itemsize >= 4 else values.astype(np.float32)
