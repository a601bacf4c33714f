"""Judging one compiled program against another. Gates and comparisons share these rules.

A gain is a change whose way back would be a loss, so swapping the sides swaps the two. Each loss
is a regression, but for that of a tradable metric beside some gain.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from mlassay.bench.results import Benchmark, hardware_of, host_of
from mlassay.kernels import Kernel, KernelPair, match_kernels
from mlassay.metrics import COMPILE_TIME, RUN_MEMORY, Figures, Metric, MetricChange, program_metrics
from mlassay.records import Record, Stage

FROM_THE_CACHE = "from the cache"
OTHER_HARDWARE = "other hardware"
ANOTHER_RUN = "time from another run"
# A host's load and clock move the CPU time of one and the same compile, for hours on end.
_COMPILE_TIME_APART = replace(COMPILE_TIME, slack=2.0, floor=2.0)


@dataclass(frozen=True)
class ProgramFacts:
    """One side: what a compile made, and what it cost."""

    figures: Figures
    kernels: Sequence[Kernel]
    passes: Mapping[str, float]
    """Seconds, by the compiler's pass."""
    host: str | None
    """The hardware on which the compile cost was measured."""
    cached: bool = False
    """Another run compiled it, so it has no compile cost."""
    sha256: str | None = None
    run_memory: int | None = None
    hardware: str | None = None
    """On which that was measured."""

    @classmethod
    def of(cls, record: Record) -> Self:
        passes: Counter[str] = Counter()
        steps = [step for step in record.steps if step.stage is Stage.COMPILE]
        cached = COMPILE_TIME.name not in record.figures and any(step.cached for step in steps)
        if not cached:
            for step in steps:
                passes.update(step.passes)
        rounded = {name: round(seconds, 2) for name, seconds in passes.items()}
        return cls(
            record.figures, record.kernels, rounded, host_of(record), cached, record.binary_sha256
        )

    @classmethod
    def of_benchmark(cls, benchmark: Benchmark) -> Self:
        record, memory = benchmark.record, benchmark.peak_memory_bytes
        return replace(cls.of(record), run_memory=memory, hardware=hardware_of(record))


@dataclass(frozen=True)
class KernelRise:
    """A kernel whose part in a metric got worse."""

    pair: KernelPair
    old: int
    new: int


@dataclass(frozen=True)
class PassRise:
    name: str
    old_seconds: float
    new_seconds: float


@dataclass(frozen=True)
class Loss:
    """A metric that got worse, and what lies behind that, the largest rise first."""

    change: MetricChange
    kernels: list[KernelRise]
    passes: list[PassRise]


@dataclass
class ProgramComparison:
    changes: list[MetricChange] = field(default_factory=list)
    """The exact metrics that differ, and the compile costs that differ beyond their noise."""
    losses: list[Loss] = field(default_factory=list)
    gains: list[Metric] = field(default_factory=list)
    pairs: list[KernelPair] = field(default_factory=list)
    same_code: bool | None = None
    """None if nothing is known to differ, but a side has no hash."""
    lost: list[Metric] = field(default_factory=list)
    """Exact metrics that only the old side has. Each is an error: it could hide a regression."""
    lacking: list[Metric] = field(default_factory=list)
    """Metrics that only the new side has."""
    cost_unjudged: str | None = None
    """Why the compile cost was not judged."""

    @property
    def regressions(self) -> list[Loss]:
        return [loss for loss in self.losses if not (loss.change.metric.tradable and self.gains)]

    @property
    def red(self) -> bool:
        return bool(self.regressions or self.lost)

    @property
    def cost_regressed(self) -> bool:
        return any(loss.change.metric.compile_cost for loss in self.losses)


def compare_programs(
    old: ProgramFacts, new: ProgramFacts, *, in_turns: bool = False
) -> ProgramComparison:
    """`in_turns`: one run compiled both sides, and did so again to confirm a change in cost."""
    found = ProgramComparison()
    if old.cached or new.cached:
        found.cost_unjudged = FROM_THE_CACHE
    elif COMPILE_TIME.name in old.figures and old.host != new.host:
        found.cost_unjudged = OTHER_HARDWARE
    if old.kernels and new.kernels:
        found.pairs = match_kernels(old.kernels, new.kernels)
    for metric in program_metrics():
        before, after = old.figures.get(metric.name), new.figures.get(metric.name)
        if metric.compile_cost and found.cost_unjudged in (FROM_THE_CACHE, OTHER_HARDWARE):
            continue
        if before is not None and after is not None:
            change = MetricChange(metric, before, after)
            if metric is COMPILE_TIME and not in_turns and _may_be_the_host(change):
                found.changes.append(change)
                found.cost_unjudged = ANOTHER_RUN
            else:
                _judge(found, change, old, new)
        elif after is not None:
            found.lacking.append(metric)
        elif before is not None and not metric.compile_cost:
            found.lost.append(metric)
    figures_differ = any(not change.metric.compile_cost for change in found.changes)
    if figures_differ or any(pair.changed for pair in found.pairs):
        found.same_code = False
    elif old.sha256 and new.sha256:
        found.same_code = old.sha256 == new.sha256
    if old.run_memory and new.run_memory and old.hardware == new.hardware:
        _judge(found, MetricChange(RUN_MEMORY, old.run_memory, new.run_memory), old, new)
    return found


def kernel_rises(metric: Metric, pairs: Sequence[KernelPair]) -> list[KernelRise]:
    """Return the kernels whose part in the metric got worse, the largest change first."""

    def part(kernel: Kernel | None) -> int:
        return int(metric.of_kernel(kernel) or 0) if kernel and metric.of_kernel else 0

    parts = [KernelRise(pair, part(pair.old), part(pair.new)) for pair in pairs]
    worse = [p for p in parts if MetricChange(metric, p.old, p.new).worsened]
    return sorted(worse, key=lambda rise: -abs(rise.new - rise.old))


def _may_be_the_host(change: MetricChange) -> bool:
    apart = replace(change, metric=_COMPILE_TIME_APART)
    return (change.is_regression or change.is_gain) and not (apart.is_regression or apart.is_gain)


def _judge(
    found: ProgramComparison, change: MetricChange, old: ProgramFacts, new: ProgramFacts
) -> None:
    metric = change.metric
    is_noisy = metric.compile_cost or metric is RUN_MEMORY
    if change.is_regression or change.is_gain or (change.exceeds(0) and not is_noisy):
        found.changes.append(change)
    if change.is_regression or _one_began(metric, found.pairs):
        passes = _pass_rises(old.passes, new.passes) if metric is COMPILE_TIME else []
        found.losses.append(Loss(change, kernel_rises(metric, found.pairs), passes))
    if change.is_gain or _one_began(metric, [KernelPair(p.new, p.old) for p in found.pairs]):
        found.gains.append(metric)


def _one_began(metric: Metric, pairs: Sequence[KernelPair]) -> bool:
    """One kernel that stops spilling must not hide another that starts."""
    rises = kernel_rises(metric, pairs) if metric.per_kernel else []
    return any(rise.pair.old and not rise.old for rise in rises)


def _pass_rises(old: Mapping[str, float], new: Mapping[str, float]) -> list[PassRise]:
    times = [PassRise(name, old.get(name, 0), seconds) for name, seconds in new.items()]
    grown = [t for t in times if t.new_seconds > (1 + COMPILE_TIME.slack) * t.old_seconds]
    return sorted(grown, key=lambda rise: rise.old_seconds - rise.new_seconds)
