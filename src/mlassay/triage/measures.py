"""What counts as a difference between two compilers: the outcome, or any of the metrics."""

from dataclasses import dataclass, field, replace
from functools import partial

from pydantic import BaseModel

from mlassay.bench.benchmarking import benchmark_case, confirm_compile_cost
from mlassay.bench.comparison import DEFAULT_THRESHOLD, Change, Rules, judge, times_of
from mlassay.bench.programs import ProgramComparison, ProgramFacts, compare_programs
from mlassay.bench.sampling import SamplingBudget
from mlassay.metrics import RUN_MEMORY, Metric, MetricChange, Unit
from mlassay.pipeline.target import Target
from mlassay.records import Outcome, Record
from mlassay.text.wording import figure_text, size_text
from mlassay.triage.trials import Trials, describe, end_alike, identity_of, raise_on_harness_error


class InconclusiveError(Exception):
    """A compiler or config cannot be judged, so the search skips it. The message says why."""


class Difference(BaseModel):
    """How a new trial compares with an old one."""

    differs: bool
    text: str
    worse: bool = False
    """It differs, and the new one's figure is the worse."""


@dataclass(frozen=True)
class Trial:
    target: Target
    record: Record


@dataclass(frozen=True)
class Measure:
    """What a search compares. `prepare` it once, `take` a trial of each side, then `compare`."""

    metric: Metric | None = None
    """None compares outcomes."""
    threshold: float | None = None
    """By default the metric's slack."""
    budget: SamplingBudget = field(default_factory=SamplingBudget)

    @property
    def needs_runs(self) -> bool:
        return self.metric is None or self.metric.sampled or self.metric.of_outputs

    def prepare(self, trials: Trials) -> None:
        """Have the trials do what this measure needs, and no more."""
        if self.metric:  # The old side takes the place of the golden values.
            trials.case = trials.case.without_goldens()
        if not self.needs_runs:
            trials.compile_only()
        if self.metric and self.metric.compile_cost:
            trials.options = replace(trials.options, compile_cache=False)

    def take(self, trials: Trials, target: Target) -> Trial:
        record = trials.test(target)
        # Accuracy is worth a search most of all where it has turned the test red.
        needs_success = self.metric and not self.metric.of_outputs
        if record.outcome is Outcome.ERROR or (record.failure and needs_success):
            raise InconclusiveError(describe(record))
        if self.metric and not self.metric.sampled and self.metric.name not in record.figures:
            raise InconclusiveError(f"it reports no figure for {self.metric.label}")
        if self.metric and self.metric.sampled and not record.run_requested:
            raise InconclusiveError(f"the case is only compiled, so it has no {self.metric.label}")
        return Trial(target, record)

    def text(self, record: Record) -> str:
        if self.metric is None or self.metric.sampled:
            return describe(record)
        if self.metric.of_outputs:
            return figure_text(self.metric, record.figures[self.metric.name])
        unit = self.metric.label if self.metric.unit is Unit.COUNT else self.metric.unit
        return f"{round(record.figures[self.metric.name], 2):,} {unit}"

    def regressions(self, old: Record, new: Record) -> ProgramComparison:
        """Find the kernels or passes that make the new record's figure worse."""
        found = compare_programs(ProgramFacts.of(old), ProgramFacts.of(new), in_turns=True)
        found.losses = [loss for loss in found.losses if loss.change.metric is self.metric]
        return found

    def compare(self, trials: Trials, old: Trial, new: Trial) -> Difference:
        if self.metric and self.metric.sampled:
            step = [identity_of(old.target), identity_of(new.target), str(self)]
            return trials.journal.once(step, Difference, partial(self._time, trials, old, new))
        if self.metric is None:
            differs = not end_alike(old.record, new.record)
            return Difference(differs=differs, text=self.text(new.record))
        if self.metric.compile_cost:
            compiled = [(trial.target, trial.record) for trial in (old, new)]
            confirm_compile_cost(
                trials.case, compiled, lambda: self._compare_figures(old, new).differs
            )
        return self._compare_figures(old, new)

    def _compare_figures(self, old: Trial, new: Trial) -> Difference:
        assert self.metric is not None
        before, after = (trial.record.figures[self.metric.name] for trial in (old, new))
        change = MetricChange(self.metric, before, after)
        differs = change.exceeds(self.threshold or self.metric.slack)
        worse = differs and change.worsened
        return Difference(differs=differs, worse=worse, text=self.text(new.record))

    def _time(self, trials: Trials, old: Trial, new: Trial) -> Difference:
        """Time the two in turns, so that a machine that drifts during the search blames neither."""
        before, after = benchmark_case([old.target, new.target], trials.case, self.budget)
        for benchmark in (before, after):
            if raise_on_harness_error(benchmark.record).failure:
                raise InconclusiveError(describe(benchmark.record))
        if self.metric is RUN_MEMORY:
            return self._compare_memory(before.peak_memory_bytes, after.peak_memory_bytes)
        rules = Rules(self.threshold or DEFAULT_THRESHOLD)
        (found,) = judge([(times_of(before), times_of(after))], rules)
        text = f"{found.change} ({found.effect.change:+.1%})" if found.effect else found.change
        if found.change in (Change.NOISY, Change.OTHER_HARDWARE):
            raise InconclusiveError(text)
        differs = found.change in (Change.SLOWER, Change.FASTER)
        return Difference(differs=differs, worse=found.change is Change.SLOWER, text=text)

    def _compare_memory(self, before: int | None, after: int | None) -> Difference:
        if not (before and after):
            raise InconclusiveError(f"it reports no figure for {RUN_MEMORY.label}")
        change = MetricChange(RUN_MEMORY, before, after)
        differs = change.exceeds(self.threshold or RUN_MEMORY.slack)
        text = f"{size_text(after)} against {size_text(before)}"
        return Difference(differs=differs, worse=differs and change.worsened, text=text)
