"""Reading what IREE's tools print: errors, since exit codes tell little, and time by pass."""

import re

from mlassay.process.running import Completed
from mlassay.records import FailureKind

_ERROR = re.compile(r"(?:^|: )(?:error|ERROR): (.*)|(Unknown command line argument '.*?')")
_CONTEXT_LINES = 2
_STATUS = re.compile(r"\b([A-Z][A-Z_]{4,});([^;\n]*)")
# The runtime turned down the case's files or flags. An input of the wrong rank or element type is
# not among these: importers and demotion flags change those in the function, and users list that.
_CASE_FAULT = re.compile(
    r"FLAGS ERROR|parsing function inputs|input list and function mismatch|looking up function"
    r"|--function= must be specified|no parameter found|no (parameter )?provider registered"
    r"|loading parameter file|parsing parameter|shape dimension \d+ mismatch|outputs specified but"
)

PASS_TIME_FLAGS = ("--mlir-timing", "--mlir-timing-display=list")

_PASS_REPORT = re.compile(
    r"^===-+===\n +\.\.\. Execution time report \.\.\.\n.*?%\)  Total\n", re.MULTILINE | re.DOTALL
)
# The first column is the sum over all threads.
_PASS_ROW = re.compile(r"^ *(\d+\.\d+) \(.*%\)  (.+)$", re.MULTILINE)
# Totals, analyses, and what only runs other passes.
_NOT_A_PASS = re.compile(
    r"^(root|Total|Rest)$|^\(A\)|Pipeline|AllExecutables|ExecutableVariants|FixedPointIterator"
)
_MOST_PASSES = 20
_SHORTEST_PASS_SECONDS = 0.05


def compiler_errors(stderr: str) -> tuple[str, str] | None:
    """Return the first error without its particulars, and all errors without their IR dumps."""
    lines = stderr.splitlines()
    errors = [(index, found) for index, line in enumerate(lines) if (found := _ERROR.search(line))]
    if not errors:
        return None
    shown: dict[int, str] = {}
    for index, _ in errors:
        shown[index] = lines[index]
        for after, line in enumerate(lines[index + 1 : index + 1 + _CONTEXT_LINES], index + 1):
            if ": note: " in line:
                break
            shown[after] = line
    first = errors[0][1]
    distinct = dict.fromkeys(shown.values())  # Each enclosing pass quotes the source line again.
    return _generalise(first[1] or first[2] or first[0]), "\n".join(distinct)


def has_status(output: str) -> bool:
    """Tell whether the output holds one of the runtime's own errors."""
    return bool(_STATUS.search(output))


def runtime_error(done: Completed) -> tuple[FailureKind, str]:
    status = _STATUS.search(done.stderr)
    cause = f"iree-run-module exited with {done.exit_code}"
    if status:
        cause = _generalise(f"{status[1]}:{status[2]}")
    if _CASE_FAULT.search(done.stderr):
        return FailureKind.CASE, cause
    if status and (status[1] == "UNAVAILABLE" or "no driver" in status[2]):
        return FailureKind.MACHINE, cause
    return FailureKind.DIAGNOSTIC, cause


def _generalise(message: str) -> str:
    """Drop shapes, values and addresses, so that one fault reads the same in every case."""
    operator = re.search(r'"(onnx\.\w+)"', message)
    message = re.split(r": (%|\"\w+\.)", message)[0]
    message = re.sub(r"<.*?>(?=['\s),]|$)", "<…>", message)
    message = re.sub(r"\b0x[0-9a-f]{6,}\b|(?<![\w.])\d{3,}\b", "N", message)
    return f"{message} ({operator[1]})" if operator and operator[1] not in message else message


def split_pass_times(stderr: str, cpu_seconds: float) -> tuple[str, dict[str, float]]:
    """Return the compiler's other messages, and the seconds of its slowest passes.

    The report holds elapsed times, which a busy host stretches. They are scaled down to add up
    to no more than the compiler's CPU time.
    """
    passes = []
    for report in _PASS_REPORT.findall(stderr):
        for seconds, name in _PASS_ROW.findall(report):
            if not _NOT_A_PASS.search(name):
                passes.append((float(seconds), name))
    total = sum(seconds for seconds, _ in passes)
    scale = cpu_seconds / total if total > cpu_seconds else 1
    kept = {
        name: round(scale * seconds, 2)
        for seconds, name in sorted(passes, reverse=True)[:_MOST_PASSES]
        if scale * seconds >= _SHORTEST_PASS_SECONDS
    }
    return _PASS_REPORT.sub("", stderr), kept
