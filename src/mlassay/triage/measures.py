"""What counts as a difference between two compilers: outcome, time, dispatch count or size."""

from dataclasses import dataclass, field
from enum import StrEnum

from pydantic import BaseModel

from mlassay.perf.benchmarking import benchmark_case
from mlassay.perf.changes import DEFAULT_THRESHOLD, Change, Rules, judge
from mlassay.perf.comparison import times_of
from mlassay.perf.gate import SIZE_SLACK
from mlassay.perf.sampling import Effort
from mlassay.pipeline.target import Target
from mlassay.records import Outcome, Record
from mlassay.triage.trials import Trials, describe, identity_of, sound


class By(StrEnum):
    OUTCOME = "outcome"
    TIME = "time"
    DISPATCHES = "dispatches"
    SIZE = "size"


class UnjudgedError(Exception):
    """A compiler can be neither blamed nor cleared. The message says why."""


class Reading(BaseModel):
    differs: bool
    text: str


@dataclass(frozen=True)
class Sample:
    target: Target
    record: Record


@dataclass(frozen=True)
class Measure:
    by: By = By.OUTCOME
    threshold: float | None = None
    """By default that of the benchmarks' gate."""
    effort: Effort = field(default_factory=Effort)

    @property
    def needs_runs(self) -> bool:
        return self.by in (By.OUTCOME, By.TIME)

    def take(self, trials: Trials, target: Target) -> Sample:
        record = trials.test(target)
        if record.outcome is Outcome.ERROR or (record.failure and self.by is not By.OUTCOME):
            raise UnjudgedError(describe(record))
        if self.by is By.DISPATCHES and record.dispatch_count is None:
            raise UnjudgedError("it reports no dispatch count")
        if self.by is By.TIME and not record.run_requested:
            raise UnjudgedError("the case is only compiled, so it has no time")
        return Sample(target, record)

    def text(self, record: Record) -> str:
        if self.needs_runs:
            return describe(record)
        return f"{self._figure(record):,} {'bytes' if self.by is By.SIZE else 'dispatches'}"

    def compare(self, trials: Trials, old: Sample, new: Sample) -> Reading:
        if self.by is By.TIME:
            step = [identity_of(old.target), identity_of(new.target), str(self)]
            return trials.journal.once(step, Reading, lambda: self._race(trials, old, new))
        if self.by is By.OUTCOME:
            # Not by the diagnostic, which releases reword.
            one, other = (s.record.failure for s in (old, new))
            differs = (one and (one.stage, one.kind)) != (other and (other.stage, other.kind))
        else:
            slack = self.threshold or (SIZE_SLACK if self.by is By.SIZE else 0)
            before, after = self._figure(old.record), self._figure(new.record)
            differs = abs(after - before) > slack * before
        return Reading(differs=differs, text=self.text(new.record))

    def _figure(self, record: Record) -> int:
        return (record.binary_bytes if self.by is By.SIZE else record.dispatch_count) or 0

    def _race(self, trials: Trials, old: Sample, new: Sample) -> Reading:
        """Time the two in turns, so that a machine that drifts during the search blames neither."""
        before, after = benchmark_case([old.target, new.target], trials.case, self.effort)
        for benchmark in (before, after):
            if sound(benchmark.record).failure:
                raise UnjudgedError(describe(benchmark.record))
        rules = Rules(self.threshold or DEFAULT_THRESHOLD)
        (found,) = judge([(times_of(before), times_of(after))], rules)
        text = f"{found.change} ({found.effect.change:+.1%})" if found.effect else found.change
        if found.change in (Change.NOISY, Change.OTHER_HARDWARE):
            raise UnjudgedError(text)
        return Reading(differs=found.change in (Change.SLOWER, Change.FASTER), text=text)
