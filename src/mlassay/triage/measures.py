"""What counts as a difference between two compilers: the outcome, or any of the metrics."""

from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from mlassay.bench.benchmarking import benchmark_case, confirm_compile_cost
from mlassay.bench.comparison import DEFAULT_THRESHOLD, Change, Rules, judge, times_of
from mlassay.bench.programs import ProgramFacts, compare_programs
from mlassay.bench.sampling import SamplingBudget
from mlassay.metrics import TIME, Metric, MetricChange, Unit
from mlassay.pipeline.target import Target
from mlassay.records import Outcome, Record
from mlassay.report import programs
from mlassay.triage.trials import Trials, describe, identity_of, sound


class UnjudgedError(Exception):
    """A compiler can be neither blamed nor cleared. The message says why."""


class Reading(BaseModel):
    differs: bool
    text: str
    worse: bool = False
    """It differs, and the new one's figure is the worse."""


@dataclass(frozen=True)
class Sample:
    target: Target
    record: Record


@dataclass(frozen=True)
class Measure:
    metric: Metric | None = None
    """None compares outcomes."""
    threshold: float | None = None
    """By default the metric's slack."""
    budget: SamplingBudget = field(default_factory=SamplingBudget)

    @property
    def needs_runs(self) -> bool:
        return self.metric is None or self.metric.sampled

    def prepare(self, trials: Trials) -> None:
        """Have the trials do what this measure needs, and no more."""
        if self.metric:  # The old side takes the place of the golden values.
            trials.case = trials.case.without_goldens()
        if not self.needs_runs:
            trials.compile_only()
        if self.metric and self.metric.compile_cost:
            trials.options = replace(trials.options, compile_cache=False)

    def take(self, trials: Trials, target: Target) -> Sample:
        record = trials.test(target)
        if record.outcome is Outcome.ERROR or (record.failure and self.metric):
            raise UnjudgedError(describe(record))
        if self.metric and not self.metric.sampled and self.metric.name not in record.figures:
            raise UnjudgedError(f"it reports no figure for {self.metric.label}")
        if self.metric is TIME and not record.run_requested:
            raise UnjudgedError("the case is only compiled, so it has no time")
        return Sample(target, record)

    def text(self, record: Record) -> str:
        if self.metric is None or self.metric.sampled:
            return describe(record)
        unit = self.metric.label if self.metric.unit is Unit.COUNT else self.metric.unit
        return f"{round(record.figures[self.metric.name], 2):,} {unit}"

    def causes(self, old: Record, new: Record) -> list[str]:
        """Name the kernels or passes that make the new record's figure worse."""
        found = compare_programs(ProgramFacts.of(old), ProgramFacts.of(new))
        found.regressions = [r for r in found.regressions if r.change.metric is self.metric]
        return programs.regressions_text(found)

    def compare(self, trials: Trials, old: Sample, new: Sample) -> Reading:
        if self.metric is TIME:
            step = [identity_of(old.target), identity_of(new.target), str(self)]
            return trials.journal.once(step, Reading, lambda: self._race(trials, old, new))
        if self.metric is None:
            # Not by the diagnostic, which releases reword.
            one, other = (s.record.failure for s in (old, new))
            differs = (one and (one.stage, one.kind)) != (other and (other.stage, other.kind))
            return Reading(differs=differs, text=self.text(new.record))
        if self.metric.compile_cost:
            compiled = [(sample.target, sample.record) for sample in (old, new)]
            confirm_compile_cost(trials.case, compiled, lambda: self._figures(old, new).differs)
        return self._figures(old, new)

    def _figures(self, old: Sample, new: Sample) -> Reading:
        assert self.metric is not None
        before, after = (sample.record.figures[self.metric.name] for sample in (old, new))
        change = MetricChange(self.metric, before, after)
        differs = change.exceeds(self.threshold or self.metric.slack)
        worse = differs and change.worsened
        return Reading(differs=differs, worse=worse, text=self.text(new.record))

    def _race(self, trials: Trials, old: Sample, new: Sample) -> Reading:
        """Time the two in turns, so that a machine that drifts during the search blames neither."""
        before, after = benchmark_case([old.target, new.target], trials.case, self.budget)
        for benchmark in (before, after):
            if sound(benchmark.record).failure:
                raise UnjudgedError(describe(benchmark.record))
        rules = Rules(self.threshold or DEFAULT_THRESHOLD)
        (found,) = judge([(times_of(before), times_of(after))], rules)
        text = f"{found.change} ({found.effect.change:+.1%})" if found.effect else found.change
        if found.change in (Change.NOISY, Change.OTHER_HARDWARE):
            raise UnjudgedError(text)
        differs = found.change in (Change.SLOWER, Change.FASTER)
        return Reading(differs=differs, worse=found.change is Change.SLOWER, text=text)
