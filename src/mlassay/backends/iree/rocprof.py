"""Timing kernels with rocprofv3, against which `torch_ops` sets its golden times on some GPUs."""

import json
import shutil
from collections.abc import Sequence

from mlassay.backends.job import Job
from mlassay.backends.rocm import rocm_folder
from mlassay.errors import UnfitError
from mlassay.options import Option

PROFILER = "rocprofv3"
OPTION = Option(
    "--benchmark-with-rocprofv3",
    action="store_true",
    help="hold golden times against the shortest kernel in rocprofv3's trace",
)
_OUTPUT = "trace"
_NS_PER_MS = 1e6


def find_profiler() -> str:
    rocm = rocm_folder() / "bin"
    if found := shutil.which(PROFILER) or shutil.which(PROFILER, path=rocm):
        return found
    raise UnfitError(f"{OPTION.flag}: {PROFILER} is neither on PATH nor in {rocm}")


def launcher(job: Job) -> Sequence[str]:
    """Return the words that go before the timer's command."""
    output = ["--output-file", str(job.folder / _OUTPUT), "--output-format", "json"]
    return [find_profiler(), "--kernel-trace", "--stats", *output, "--"]


def shortest_kernel_ms(job: Job) -> float:
    """Return the shortest dispatch in the trace. That suits a program of one kernel only."""
    try:
        trace = json.loads((job.folder / f"{_OUTPUT}_results.json").read_bytes())
        shortest = float(trace["rocprofiler-sdk-tool"][0]["summary"][0]["stats"]["min"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UnfitError(f"{PROFILER} captured no kernel on this machine: {error!r}") from error
    if not shortest > 0:
        raise UnfitError(f"{PROFILER} gave a kernel time of {shortest} ns")
    return shortest / _NS_PER_MS
