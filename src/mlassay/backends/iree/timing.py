"""Timing a compiled program with `iree-benchmark-module`.

On request it runs under rocprofv3, against which `torch_ops` sets its golden times on some GPUs.
"""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import BaseModel, ValidationError

from mlassay.backends.faults import StageError
from mlassay.backends.interface import Timing
from mlassay.backends.iree import resident
from mlassay.backends.iree.diagnostics import runtime_error
from mlassay.backends.iree.kernels import kernel_of
from mlassay.backends.iree.runtime import (
    Runtime,
    in_scratch_folder,
    invocation_arguments,
    write_inputs,
)
from mlassay.backends.iree.tools import TIMER, device_uri
from mlassay.backends.job import Job, Program
from mlassay.backends.rocm import rocm_folder
from mlassay.cases.case import Invocation
from mlassay.errors import UnfitError
from mlassay.options import Option
from mlassay.process.running import Command
from mlassay.records import FailureKind

_SHARED_TIMER = "a clock around each call through the Python bindings"
_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
_MOST_SAMPLES = 200
_WARM_UP_SHARE = 0.2
_LAUNCHES_IN_A_BATCH = 20
"""A kernel's benchmark submits this many at once, so that waiting for the device counts little."""
_BATCHES = 4
_PILOT_FILE = "pilot.json"

PROFILER = "rocprofv3"
ROCPROF_OPTION = Option(
    "--benchmark-with-rocprofv3",
    action="store_true",
    help="hold golden times against the shortest kernel in rocprofv3's trace",
)
_TRACE = "trace"
_NS_PER_MS = 1e6


class _BenchmarkRow(BaseModel):
    name: str
    run_type: str
    real_time: float
    time_unit: Literal["ns", "us", "ms", "s"]
    calls: float | None = None
    """Only the rows of kernels have it."""
    error_occurred: bool = False


class BenchmarkReport(BaseModel):
    """What the tool writes, in Google Benchmark's format."""

    benchmarks: list[_BenchmarkRow]

    @property
    def latencies_ms(self) -> list[float]:
        return [ms for row, ms in self._times() if row.calls is None]

    @property
    def kernels_ms(self) -> dict[str, float]:
        return {
            row.name.partition("/")[2]: ms for row, ms in self._times() if row.calls is not None
        }

    @property
    def functions_ms(self) -> dict[str, float]:
        """The median time of each function, where several were timed."""
        times = defaultdict(list)
        for row, ms in self._times():
            times[row.name].append(ms)
        return {function: median(repetitions) for function, repetitions in times.items()}

    def _times(self) -> list[tuple[_BenchmarkRow, float]]:
        rows = [r for r in self.benchmarks if r.run_type == "iteration" and not r.error_occurred]
        return [(row, row.real_time * _MS_PER_UNIT[row.time_unit]) for row in rows]


class _Pilot(BaseModel):
    """What an untimed first process tells all later ones."""

    function: str
    latency_ms: float
    kernels_ms: dict[str, float]


def measure(
    timer: Runtime, job: Job, program: Program, invocation: Invocation, seconds: float
) -> Timing:
    """Each sample is one call, or for a very quick program the mean of a few."""
    pilot = _pilot(timer, job, program, invocation, seconds)
    calls = max(1, round(1000 * seconds / pilot.latency_ms))
    samples = min(calls, _MOST_SAMPLES)
    warm_up = math.ceil(_WARM_UP_SHARE * samples)
    report = _run(
        timer,
        job,
        invocation_arguments(job, program, replace(invocation, function=pilot.function)),
        [
            f"--benchmark_min_time={calls // samples}x",
            f"--benchmark_repetitions={warm_up + samples}",
        ],
    )
    return Timing(TIMER, tuple(report.latencies_ms[warm_up:]), pilot.kernels_ms)


def shared_timing(
    timer: Runtime, job: Job, program: Program, invocation: Invocation
) -> object | None:
    """Return what `shared_timer` reads of one call, if the bindings can make that call."""
    if not (resident.has_bindings(timer.tool) and resident.is_plain(timer.flags, invocation)):
        return None
    write_inputs(job, invocation)
    call = resident.call_of(job, program, invocation)
    return call._asdict() if call else None


def measure_together(timer: Runtime, job: Job, listed: Path, seconds: float) -> list[Timing]:
    out = job.folder / "times.json"
    device = [device_uri(timer.flags), *resident.driver_flags(timer.flags)]
    command = Command.python_module(
        f"{__package__}.shared_timer",
        [str(listed), str(seconds), str(out), *device],
        (f"{__package__}.resident_device",),
        resident.python_environment(timer.tool, timer.environment),
    )
    done = job.run_tool("IREE's Python bindings", command)
    if done.exit_code:
        raise job.fail(*runtime_error(done), done.stderr)
    return [Timing(_SHARED_TIMER, tuple(times)) for times in json.loads(out.read_bytes())]


def time_once(
    timer: Runtime,
    job: Job,
    program: Program,
    invocation: Invocation,
    flags: Sequence[str],
    *,
    with_rocprof: bool,
) -> Timing:
    function = timer.function_of(job, program, invocation)
    arguments = invocation_arguments(job, program, replace(invocation, function=function))
    if with_rocprof:
        # Or it writes .rocprofv3/ wherever its command is run, also when that is pasted.
        environment = {"ROCPROF_TMPDIR": str(job.folder), **timer.environment}
        timer = replace(timer, environment=environment)
        _run(timer, job, arguments, flags, _profiler_launcher(job))
        return Timing(PROFILER, (_shortest_kernel_ms(job),))
    return Timing(TIMER, tuple(_run(timer, job, arguments, flags).latencies_ms))


def _pilot(
    timer: Runtime, job: Job, program: Program, invocation: Invocation, seconds: float
) -> _Pilot:
    """Profiling slows the program, so the kernels are timed here and never in a timed process."""
    path = job.folder / _PILOT_FILE
    if path.exists():
        return _Pilot.model_validate_json(path.read_bytes())
    function = timer.function_of(job, program, invocation)
    arguments = invocation_arguments(job, program, replace(invocation, function=function))
    flags = [f"--benchmark_min_time={seconds / 4:f}s", "--benchmark_repetitions=2"]
    try:
        report = _run(timer, job, arguments, [*flags, "--dispatch_statistics"])
    except StageError as error:
        if error.failure.kind not in (FailureKind.DIAGNOSTIC, FailureKind.CASE):
            raise
        report = _run(timer, job, arguments, flags)  # Not every release and driver can profile.
    kernels_ms = time_kernels(timer, job, program) or report.kernels_ms
    pilot = _Pilot(function=function, latency_ms=min(report.latencies_ms), kernels_ms=kernels_ms)
    path.write_text(pilot.model_dump_json())
    return pilot


def time_kernels(timer: Runtime, job: Job, program: Program) -> dict[str, float]:
    """Return each kernel's time in one call: that of a launch alone, times its launches.

    The time of a launch comes from the median of a few batches.
    """
    flags = [
        f"--batch_size={_LAUNCHES_IN_A_BATCH}",
        f"--benchmark_min_time={_LAUNCHES_IN_A_BATCH}x",
        f"--benchmark_repetitions={_BATCHES}",
    ]
    kernels_ms = {}
    for module, prefix in program.kernel_benchmarks.items():
        kernels = {
            kernel.name.removeprefix(prefix): kernel
            for kernel in program.kernels
            if kernel.name.startswith(prefix)
        }
        for function, ms in _run(timer, job, [f"--module={module}"], flags).functions_ms.items():
            if name := kernel_of(function, kernels):
                kernels_ms[prefix + name] = ms * kernels[name].launches
    return kernels_ms


def _run(
    timer: Runtime,
    job: Job,
    arguments: Sequence[str],
    flags: Sequence[str],
    launcher: Sequence[str] = (),
) -> BenchmarkReport:
    path = job.folder / "times.json"
    path.unlink(missing_ok=True)
    shown = Command(
        [*launcher, str(timer.tool), *timer.flags, *arguments, *flags],
        job.case.folder,
        timer.environment,
    )
    to_file = [f"--benchmark_out={path}", "--benchmark_out_format=json"]
    command = in_scratch_folder(job, replace(shown, argv=[*shown.argv, *to_file]))
    done = job.run_tool(TIMER, command, shown)
    if done.exit_code:
        kind, cause = runtime_error(done)
        raise job.fail(kind, cause.replace("iree-run-module", TIMER), done.stderr)
    try:
        report = BenchmarkReport.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        report = BenchmarkReport(benchmarks=[])
    if min(report.latencies_ms, default=0) <= 0:
        raise job.fail(
            FailureKind.DIAGNOSTIC, f"{TIMER} exited with 0, but gave no time", done.stderr
        )
    return report


def find_profiler() -> str:
    rocm = rocm_folder() / "bin"
    if found := shutil.which(PROFILER) or shutil.which(PROFILER, path=rocm):
        return found
    raise UnfitError(f"{ROCPROF_OPTION.flag}: {PROFILER} is neither on PATH nor in {rocm}")


def _profiler_launcher(job: Job) -> Sequence[str]:
    """Return the words that go before the timer's command."""
    output = ["--output-file", str(job.folder / _TRACE), "--output-format", "json"]
    return [find_profiler(), "--kernel-trace", "--stats", *output, "--"]


def _shortest_kernel_ms(job: Job) -> float:
    """Return the shortest dispatch in the trace. That suits a program of one kernel only."""
    try:
        trace = json.loads((job.folder / f"{_TRACE}_results.json").read_bytes())
        shortest = float(trace["rocprofiler-sdk-tool"][0]["summary"][0]["stats"]["min"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UnfitError(f"{PROFILER} captured no kernel on this machine: {error!r}") from error
    if not shortest > 0:
        raise UnfitError(f"{PROFILER} gave a kernel time of {shortest} ns")
    return shortest / _NS_PER_MS
