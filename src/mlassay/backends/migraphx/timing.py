"""The times of a compiled program's kernels, from `migraphx-driver perf`."""

import re
from collections.abc import Collection
from dataclasses import replace

from mlassay.backends.faults import StageError
from mlassay.backends.interface import Timing
from mlassay.backends.job import Job
from mlassay.backends.migraphx.diagnostics import cause_of
from mlassay.cases.case import Invocation
from mlassay.numerics.element_types import is_integer
from mlassay.process.running import Command

PROFILER = "migraphx-driver perf"
_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_TOTAL = re.compile(rf"^Total time: ({_NUMBER})ms(?:.*Median: ({_NUMBER})ms)?", re.MULTILINE)
_KERNEL = re.compile(rf"^(\S.*?): ({_NUMBER})ms(?: / (\d+) = \S+ms)?, \S+%\s*$", re.MULTILINE)
# For each iteration, the driver runs the program once whole and once kernel by kernel.
_RUNS_PER_ITERATION = 2
# It keeps every kernel's time from every iteration.
_MOST_ITERATIONS = 2000


def parse_report(text: str) -> Timing | None:
    """Read the time of one inference, which is the median where the release prints one."""
    _, found, summary = text.rpartition("Summary:")
    if not found or not (total := _TOTAL.search(summary)) or not float(total[2] or total[1]):
        return None
    # Parameters, literals and the return are listed too, with an @.
    kernels = [row for row in _KERNEL.findall(summary[: total.start()]) if row[0][0] != "@"]
    times = {name: float(time) for name, time, _ in kernels}
    launches = {name: int(count) for name, _, count in kernels if count}
    return Timing(PROFILER, (float(total[2] or total[1]),), times, launches)


def fill_flags(invocation: Invocation, parameters: Collection[str]) -> list[str]:
    """The driver makes up its inputs, and a random token id would index outside its table."""
    flags = []
    for argument in invocation.arguments:
        value = argument.value
        if argument.name in parameters and not isinstance(value, str) and is_integer(value.dtype):
            flags += ["--fill1" if value.any() else "--fill0", argument.name]
    return flags


def kernel_times(job: Job, perf: Command, seconds: float, latency_ms: float) -> Timing:
    """Profile for about `seconds`. A failure is no verdict, since the inputs are not the case's."""
    fitting = int(1000 * seconds / (_RUNS_PER_ITERATION * latency_ms))
    iterations = min(max(fitting, 1), _MOST_ITERATIONS)
    command = replace(perf, argv=[*perf.argv, "--iterations", str(iterations)])
    try:
        done = job.run_tool(PROFILER, command)
    except StageError as error:
        cause = error.failure.cause
    else:
        if not done.exit_code and (report := parse_report(done.stdout)):
            return report
        cause = cause_of(done.stderr, "")
    job.warnings.append(f"{PROFILER} gives no times of kernels: {cause}")
    return Timing(PROFILER, ())
