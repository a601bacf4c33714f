"""Timing a compiled program with `migraphx-driver perf`."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from mlassay.backends.interface import Timing
from mlassay.backends.job import Job
from mlassay.backends.migraphx.diagnostics import cause_of
from mlassay.cases.case import Invocation
from mlassay.numerics.element_types import is_integer
from mlassay.process.running import Command
from mlassay.records import FailureKind

TIMER = "migraphx-driver perf"
_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_TOTAL = re.compile(rf"^Total time: ({_NUMBER})ms(?:.*Median: ({_NUMBER})ms)?", re.MULTILINE)
_KERNEL = re.compile(rf"^(\S.*?): ({_NUMBER})ms(?: / \d+ = \S+ms)?, \S+%\s*$", re.MULTILINE)
# For each iteration, the driver runs the program once whole and once kernel by kernel.
_RUNS_PER_ITERATION = 2
# It keeps every kernel's time from every iteration.
_MOST_ITERATIONS = 2000


def parse_report(text: str) -> Timing | None:
    """Read the time of one inference, which is the median where the release prints one."""
    _, found, summary = text.rpartition("Summary:")
    if not found or not (total := _TOTAL.search(summary)) or not float(total[2] or total[1]):
        return None
    kernels = _KERNEL.findall(summary[: total.start()])
    # Parameters, literals and the return are listed too, with an @.
    times = {name: float(time) for name, time in kernels if not name.startswith("@")}
    return Timing(TIMER, (float(total[2] or total[1]),), times)


def fill_flags(invocation: Invocation, parameters: Collection[str]) -> list[str]:
    """The driver makes up its inputs, and a random token id would index outside its table."""
    flags = []
    for argument in invocation.arguments:
        value = argument.value
        if argument.name in parameters and not isinstance(value, str) and is_integer(value.dtype):
            flags += ["--fill1" if value.any() else "--fill0", argument.name]
    return flags


@dataclass
class DriverTimer:
    """Times one program, and remembers how long it takes in order to fill the next budget."""

    command: Command
    last_ms: float | None = None

    def measure(self, job: Job, seconds: float) -> Timing:
        if self.last_ms is None:
            pilot = self._perf(job, 1)
            if self._iterations(seconds) == 1:
                return pilot
        return self._perf(job, self._iterations(seconds))

    def _iterations(self, seconds: float) -> int:
        assert self.last_ms is not None
        fitting = int(1000 * seconds / (_RUNS_PER_ITERATION * self.last_ms))
        return min(max(fitting, 1), _MOST_ITERATIONS)

    def _perf(self, job: Job, iterations: int) -> Timing:
        argv = [*self.command.argv, "--iterations", str(iterations)]
        done = job.run_tool(TIMER, replace(self.command, argv=argv))
        if done.exit_code or (timing := parse_report(done.stdout)) is None:
            cause = f"{TIMER} reports no time: {cause_of(done.stderr, '')}"
            raise job.fail(FailureKind.DIAGNOSTIC, cause, f"{done.stderr}\n{done.stdout}")
        self.last_ms = timing.latencies_ms[0]
        return timing
