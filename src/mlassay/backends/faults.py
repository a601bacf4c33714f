"""The ways of failing that all tools share: hangs, crashes and a machine that gives out."""

import re

from mlassay.process.running import Completed
from mlassay.records import Failure, FailureKind, Stage
from mlassay.storage.redaction import redact

_LINES_SHOWN = 40
_LINE_WIDTH = 400
_CAUSE_WIDTH = 200
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MEMORY_FAULT = re.compile(
    r"Memory access fault by GPU|hipErrorIllegalAddress|HSA_STATUS_ERROR_MEMORY_\w+"
    r"|CUDA_ERROR_(ILLEGAL|MISALIGNED)_ADDRESS|VK_ERROR_DEVICE_LOST"
    r"|an illegal memory access"
)
_MACHINE_FAULT = re.compile(
    r"No space left on device|out of disk space|Disk quota exceeded|Too many open files"
    r"|File too large|Read-only file system|Input/output error|Resource temporarily unavailable"
    r"|Cannot allocate memory|[Oo]ut of memory|std::bad_alloc|\bMemoryError"
    r"|allocator failed the request"
    r"|[Ff]ailed to allocate memory|failed to map segment|VK_ERROR_OUT_OF_\w+_MEMORY"
    r"|no ROCm-capable device|invalid device ordinal"
    # A shell's report of a tool's own child, such as the linker, that was ended from outside.
    r"|(?m:^(Killed|Terminated|Hangup|File size limit exceeded)\b.*$)"
    r"|error while loading shared libraries|(Device or resource|[Dd]evice( is)?) busy"
    r"|hipErrorNoDevice|hipErrorOutOfMemory|CUDA_ERROR_(NO_DEVICE|DEVICE_UNAVAILABLE|OUT_OF_MEMORY)"
)
_CRASH_REASON = re.compile(r"(Assertion .* failed|UNREACHABLE executed|LLVM ERROR: .*|what\(\):.*)")
OUTSIDE_SIGNALS = {
    "SIGKILL": "was killed, most likely for lack of memory",
    "SIGXFSZ": "hit the limit on file size",
    "SIGTERM": "was ended from outside",
    "SIGHUP": "was ended from outside",
    "SIGINT": "was ended from outside",
}


class StageError(Exception):
    """A stage ended in failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def stage_error(
    stage: Stage, kind: FailureKind, cause: str, details: str = "", command: object = ""
) -> StageError:
    cause = _clip(" ".join(redact(_COLOUR.sub("", cause)).split()), _CAUSE_WIDTH)
    return StageError(
        Failure(stage=stage, kind=kind, cause=cause, details=excerpt(details), command=str(command))
    )


def common_fault(tool: str, done: Completed) -> tuple[FailureKind, str] | None:
    """Return the kind and cause of a failure that needs no knowledge of the tool."""
    if done.exit_code == 0 and not done.timed_out:
        return None
    output = f"{done.stderr}\n{done.stdout}"
    if fault := _MEMORY_FAULT.search(output):
        return FailureKind.MEMORY_FAULT, f"{tool}: {fault[0]}"
    if done.timed_out:
        return FailureKind.TIMEOUT, f"{tool} timed out"
    if done.signal_name in OUTSIDE_SIGNALS:
        return FailureKind.MACHINE, f"{tool} {OUTSIDE_SIGNALS[done.signal_name]}"
    if fault := _MACHINE_FAULT.search(output):
        return FailureKind.MACHINE, f"{tool}: {fault[0]}"
    if done.signal_name:
        reason = _CRASH_REASON.search(output)
        cause = f"{tool} crashed ({done.signal_name})"
        return FailureKind.CRASH, f"{cause}: {reason[0]}" if reason else cause
    return None


def excerpt(text: str) -> str:
    """Cut a tool's output down to what fits on a screen: its start, and its last lines."""
    lines = redact(_COLOUR.sub("", text)).strip().splitlines()
    if (extra := len(lines) - _LINES_SHOWN) > 0:
        lines[_LINES_SHOWN - 10 : -10] = [f"[{extra:,} more lines]"]
    return "\n".join(_clip(line, _LINE_WIDTH) for line in lines)


def _clip(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width - 1]}…"
