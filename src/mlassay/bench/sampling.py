"""Timing verified programs, process after process, until the answer is tight or time is up."""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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


@dataclass
class BenchmarkSubject:
    """A program that has passed its check, and the benchmark that takes its times."""

    benchmark: Benchmark
    attempt: Attempt
    timings: list[Timing] = field(default_factory=list)
    medians: list[float] = field(default_factory=list)
    memory_peaks: list[int] = field(default_factory=list)

    def add(self, timing: Timing) -> None:
        """Thin a quick program's samples evenly: all of them would be megabytes of results."""
        step = math.ceil(len(timing.latencies_ms) / _SAMPLES_KEPT)
        kept = tuple(float(f"{ms:.6g}") for ms in timing.latencies_ms[::step])
        self.timings.append(replace(timing, latencies_ms=kept))
        self.medians.append(median(kept))
        peaks = [step.peak_memory_bytes or 0 for step in self.attempt.job.steps]
        if any(peaks):
            self.memory_peaks.append(max(peaks))


def time_subjects(subjects: Sequence[BenchmarkSubject], budget: SamplingBudget) -> None:
    """Time one program, or two in turns, alone on the host, and fill in their benchmarks."""
    if subjects:
        with subjects[0].attempt.alone_on_host():
            _take_turns(subjects, budget)


def _take_turns(subjects: Sequence[BenchmarkSubject], budget: SamplingBudget) -> None:
    """Two go in the order AB BA AB, so that neither drift nor going first favours one."""
    ends = time.monotonic() + budget.budget_seconds * len(subjects)
    running, rounds, precise = list(subjects), 0, False
    while running and not precise and (rounds < FEWEST_PROCESSES or time.monotonic() < ends):
        for subject in running[::-1] if rounds % 2 else running:
            try:
                subject.add(subject.attempt.measure(budget.process_seconds))
            except StageError as error:
                _note_failure(subject, error.failure)
                running = [other for other in running if other is not subject]
        rounds += 1
        precise = rounds >= _FEWEST_TO_STOP_EARLY and _margin(running) <= budget.precision
    pairing = uuid.uuid4().hex if len(running) > 1 else None
    for subject in running:
        _note_times(subject, precise, pairing)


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
    """No list excuses it: the lists are about the test, which this program has just passed."""
    record = subject.benchmark.record
    record.failure = failure
    record.outcome = decide(Observation(record.extent, failure), []).outcome


def _note_times(subject: BenchmarkSubject, precise: bool, pairing: str | None) -> None:
    benchmark, timings, job = subject.benchmark, subject.timings, subject.attempt.job
    benchmark.timer, benchmark.command = timings[0].timer, job.last_command
    benchmark.samples_ms = [list(timing.latencies_ms) for timing in timings]
    benchmark.precise, benchmark.pairing = precise, pairing
    # Not the largest: a back end's first round may also have profiled the program.
    benchmark.peak_memory_bytes = median_low(subject.memory_peaks or [0]) or None
    benchmark.record.warnings = list(dict.fromkeys(job.warnings))
    benchmark.kernels_ms = _median_kernel_times(timings)
    if benchmark.record.outcome.green:
        job.discard_folder()


def _median_kernel_times(timings: Sequence[Timing]) -> dict[str, float]:
    """Return each kernel's median over the processes that were profiled, the slowest first."""
    profiles = [timing.kernels_ms for timing in timings if timing.kernels_ms]
    times = {}
    for name in sorted(set().union(*profiles)):
        times[name] = median(profile.get(name, 0) for profile in profiles)
    return dict(sorted(times.items(), key=lambda kernel: -kernel[1]))
