"""The worker's end: one request from the command line, and a log of what came of it.

Code that runs in a worker keeps to the standard library of Python 3.10 and to the stack itself,
because the worker may run under a Python that has nothing else.
"""

import json
import math
import os
import re
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]
WARM_UP_SHARE = 0.2
"""Of the time for which a call is then clocked."""
_LINE_WIDTH = 390
_MOST_SAMPLES = 10_000

_RESET_PEAK_MEMORY = "5"
SECOND_CALL = "second call"
"""The name of its phase."""
SECOND_FOLDER = "second"


class CaseError(Exception):
    """The case or the config is at fault, not the stack."""


class MachineError(Exception):
    """Something that the stack needs is not on the machine."""


class Log:
    """One JSON object a line, written at once, so that a crash leaves the phase that it hit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, **event: Any) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")

    @contextmanager
    def phase(self, stage: str, name: str, *, on_gpu: bool = False) -> Iterator[None]:
        self.write(stage=stage, phase=name, device="GPU" if on_gpu else "CPU")
        with suppress(OSError):  # Where this is refused, a peak includes the earlier phases.
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY)
        started, cpu_before = time.perf_counter(), _cpu_seconds()
        yield
        seconds, cpu = time.perf_counter() - started, _cpu_seconds() - cpu_before
        self.write(seconds=seconds, cpu_seconds=cpu, peak_memory_bytes=_peak_memory())


def make_calls(request: Json, log: Log, call: Callable[[Path], Any], *, on_gpu: bool) -> Json:
    """Call a program, which writes its results into a folder; and again, if there is time."""
    folder, started = Path(request["folder"]), time.perf_counter()
    with log.phase("run", "run", on_gpu=on_gpu):
        calls = [call(folder)]
    if time.perf_counter() - started < request.get("spare_seconds", math.inf):
        (folder / SECOND_FOLDER).mkdir(exist_ok=True)
        with log.phase("run", SECOND_CALL, on_gpu=on_gpu):
            calls.append(call(folder / SECOND_FOLDER))
    return {"calls": calls}


def call_in_turn(
    calls: list[Json], parts: Sequence[Callable[[Json], Sequence[Any]]], inputs: Json
) -> list[Any]:
    """Make the calls of `linking.Linked`, and return the last one's results."""
    values = dict(inputs)
    for call in calls:
        given = {name: values[value] for name, value in call["inputs"].items() if value in values}
        results = parts[call["part"]](given)
        for index, name in enumerate(call["outputs"]):
            values[name] = results[index]
    return list(results)


def clocked(call: Callable[[], object], seconds: float) -> list[float]:
    """Return the milliseconds of each call in about `seconds`, and of at least one."""
    latencies: list[float] = []
    end = time.perf_counter() + seconds
    while not latencies or (time.perf_counter() < end and len(latencies) < _MOST_SAMPLES):
        started = time.perf_counter()
        call()
        latencies.append(1000 * (time.perf_counter() - started))
    return latencies


def _cpu_seconds() -> float:
    """With those of finished children, in which a stack may compile its kernels."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _peak_memory() -> int | None:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else None


def serve(actions: Mapping[str, Callable[[Json, Log], Json]]) -> None:
    action, request = sys.argv[1], json.loads(sys.argv[2])
    log = Log(Path(request["log"]))
    try:
        Path(request["folder"]).mkdir(parents=True, exist_ok=True)
        log.write(reply=actions[action](request, log))
    except Exception as error:
        fault = _whose_fault(error)
        if fault == "harness fault":
            traceback.print_exc()
        # Wrapped, since a record cuts long lines, and the reason often comes last.
        for line in f"{type(error).__name__}: {error}".splitlines():
            print(textwrap.fill(line, _LINE_WIDTH, break_long_words=False), file=sys.stderr)
        log.write(fault=fault, message=str(error) or type(error).__name__)
        sys.exit(1)


def _whose_fault(error: Exception) -> str:
    """Return a value of `FailureKind`. A bug of ours must never look like the stack's."""
    if isinstance(error, CaseError):
        return "case fault"
    if isinstance(error, MachineError | ImportError | OSError | MemoryError):
        return "machine fault"
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    # pybind11 turns the stacks' C++ exceptions into RuntimeError.
    if isinstance(error, RuntimeError) or frame.f_globals["__name__"].startswith("onnx"):
        return "diagnostic"
    return "harness fault"
