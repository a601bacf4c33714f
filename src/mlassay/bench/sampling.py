"""Timing programs, process after process, until the answer is tight or time is up."""

import math
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import median, median_low

from mlassay.backends.faults import StageError
from mlassay.backends.interface import Timing
from mlassay.bench.results import Benchmark
from mlassay.bench.statistics import FEWEST_PROCESSES, median_interval, paired_effect
from mlassay.pipeline.outcomes import Observation, decide
from mlassay.pipeline.stages import Attempt
from mlassay.records import Failure

# The spread of fewer processes is too often small by luck to stop on.
_FEWEST_TO_STOP_EARLY = 10
_PROCESSES_PER_BUDGET = 100
_SHARED_PROCESSES_PER_BUDGET = 10
_LONGEST_PROCESS_SECONDS = 1.0
_SAMPLES_KEPT = 500


@dataclass(frozen=True)
class SamplingBudget:
    budget_seconds: float = 30.0
    """For each case and config. Three processes run even if they take longer."""
    precision: float = 0.01
    """Sampling ends once the 95% interval is within this share of its centre."""

    @property
    def process_seconds(self) -> float:
        """Short, since most of the noise is between processes and only more of them lower it."""
        return min(self.budget_seconds / _PROCESSES_PER_BUDGET, _LONGEST_PROCESS_SECONDS)

    @property
    def shared_seconds(self) -> float:
        """For each program in a shared process, whose start takes none of the budget."""
        return min(self.budget_seconds / _SHARED_PROCESSES_PER_BUDGET, _LONGEST_PROCESS_SECONDS)


@dataclass
class BenchmarkSubject:
    """A program that has been tested, and the benchmark that takes its times."""

    benchmark: Benchmark
    attempt: Attempt
    timings: list[Timing] = field(default_factory=list)
    medians: list[float] = field(default_factory=list)
    memory_peaks: list[int] = field(default_factory=list)
    shared_call: object | None = None
    """If set, it is timed in one process with others, and this is what the back end needs."""
    command: str = ""
    failed: bool = False
    """The timer failed on it."""

    def add(self, timing: Timing) -> None:
        """Thin a quick program's samples evenly: all of them would be megabytes of results."""
        step = math.ceil(len(timing.latencies_ms) / _SAMPLES_KEPT)
        kept = tuple(float(f"{ms:.6g}") for ms in timing.latencies_ms[::step])
        self.timings.append(replace(timing, latencies_ms=kept))
        self.medians.append(median(kept))
        peaks = [step.peak_memory_bytes or 0 for step in self.attempt.job.steps]
        if any(peaks) and self.shared_call is None:
            self.memory_peaks.append(max(peaks))


def share_processes(subjects: Sequence[BenchmarkSubject]) -> bool:
    """Have one layer's sides timed with other layers, if all can be: a timer must not differ.

    Opening a GPU takes hundreds of times as long as a layer does.
    """
    calls = []
    for subject in subjects:
        attempt = subject.attempt
        if not (attempt.job.case.layer and attempt.program and attempt.invocation):
            return False
        calls.append(
            attempt.backend.shared_timing(attempt.job, attempt.program, attempt.invocation)
        )
    if None in calls:
        return False
    for subject, call in zip(subjects, calls, strict=True):
        subject.shared_call, subject.attempt.invocation = call, None  # Its tensors can be freed.
    return True


def time_subjects(cases: Sequence[Sequence[BenchmarkSubject]], budget: SamplingBudget) -> None:
    """Time each case's program, or its two in turns, alone on the host; fill in the benchmarks."""
    if unfinished := [list(sides) for sides in cases if sides]:
        with unfinished[0][0].attempt.alone_on_host():
            _take_turns(unfinished, budget)


def _take_turns(cases: list[list[BenchmarkSubject]], budget: SamplingBudget) -> None:
    """Two go in the order AB BA AB, so that neither drift nor going first favours one."""
    ends = time.monotonic() + budget.budget_seconds * sum(map(len, cases))
    unfinished, rounds = cases, 0
    while unfinished and (rounds < FEWEST_PROCESSES or time.monotonic() < ends):
        processes = _processes(unfinished)
        for subjects in processes[::-1] if rounds % 2 else processes:
            _sample(subjects, budget)
        rounds += 1
        for sides in unfinished:
            sides[:] = [subject for subject in sides if not subject.failed]
        unfinished = [sides for sides in unfinished if sides and not _is_precise(sides, budget)]
    for sides in cases:
        pairing = uuid.uuid4().hex if len(sides) > 1 else None
        for subject in sides:
            _note_times(subject, _is_precise(sides, budget), pairing)


def _processes(cases: Sequence[Sequence[BenchmarkSubject]]) -> list[list[BenchmarkSubject]]:
    """Group the subjects that one process times: those of one target that can share it."""
    groups = defaultdict(list)
    for subject in chain.from_iterable(cases):
        owner = subject if subject.shared_call is None else subject.attempt.backend
        groups[id(owner)].append(subject)
    return list(groups.values())


def _sample(subjects: Sequence[BenchmarkSubject], budget: SamplingBudget) -> None:
    """Run one process. If a shared one fails, each subject gets its own, to find the cause."""
    first = subjects[0]
    try:
        if first.shared_call is None:
            timings = [first.attempt.measure(budget.process_seconds)]
        else:
            calls = [subject.shared_call for subject in subjects]
            timings = first.attempt.measure_together(calls, budget.shared_seconds)
    except StageError as error:
        if len(subjects) == 1:
            _note_failure(first, error.failure)
            return
        for subject in subjects:
            _sample([subject], budget)
        if not any(subject.failed for subject in subjects):
            warning = f"a process that timed several layers failed, and none fails alone: {error}"
            first.attempt.job.warnings.append(warning)
        return
    for subject, timing in zip(subjects, timings, strict=True):
        subject.add(timing)
        subject.command = first.attempt.job.last_command


def _is_precise(sides: Sequence[BenchmarkSubject], budget: SamplingBudget) -> bool:
    return len(sides[0].medians) >= _FEWEST_TO_STOP_EARLY and _margin(sides) <= budget.precision


def _margin(subjects: Sequence[BenchmarkSubject]) -> float:
    """Return half the width of the interval that matters: of the time, or of the two's ratio."""
    medians = [subject.medians for subject in subjects]
    if len(medians) == 2:
        effect = paired_effect(*medians)
        return (effect.high - effect.low) / (1 + effect.change) / 2
    if medians and (interval := median_interval(medians[0])):
        low, high = interval
        return (high - low) / median(medians[0]) / 2
    return math.inf


def _note_failure(subject: BenchmarkSubject, failure: Failure) -> None:
    """No list excuses it: the lists are about the test. A wrong program keeps its verdict."""
    record, subject.failed = subject.benchmark.record, True
    if subject.benchmark.wrong:
        record.warnings.append(f"it could not be timed: {failure.cause}")
        return
    record.failure = failure
    record.outcome = decide(Observation(record.extent, failure), []).outcome


def _note_times(subject: BenchmarkSubject, precise: bool, pairing: str | None) -> None:
    benchmark, timings, job = subject.benchmark, subject.timings, subject.attempt.job
    benchmark.timer, benchmark.command = timings[0].timer, subject.command
    benchmark.samples_ms = [list(timing.latencies_ms) for timing in timings]
    benchmark.precise, benchmark.pairing = precise, pairing
    # Not the largest: a back end's first round may also have profiled the program.
    benchmark.peak_memory_bytes = median_low(subject.memory_peaks or [0]) or None
    benchmark.record.warnings = list(dict.fromkeys([*benchmark.record.warnings, *job.warnings]))
    benchmark.kernels_ms = _median_kernel_times(timings)
    for timing in timings:
        benchmark.launches |= timing.launches
    if benchmark.record.outcome.green:
        job.discard_folder()


def _median_kernel_times(timings: Sequence[Timing]) -> dict[str, float]:
    """Return each kernel's median over the processes that were profiled, the slowest first."""
    profiles = [timing.kernels_ms for timing in timings if timing.kernels_ms]
    times = {}
    for name in sorted(set().union(*profiles)):
        times[name] = median(profile.get(name, 0) for profile in profiles)
    return dict(sorted(times.items(), key=lambda kernel: -kernel[1]))
