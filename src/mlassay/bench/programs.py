"""Judging one compiled program against another. Gates and comparisons share these rules."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from mlassay.bench.results import host_of
from mlassay.kernels import Kernel, KernelPair, match_kernels
from mlassay.metrics import COMPILE_TIME, Figures, Metric, MetricChange, program_metrics
from mlassay.records import Record, Stage

FROM_THE_CACHE = "from the cache"
OTHER_HARDWARE = "other hardware"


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

    @classmethod
    def of(cls, record: Record) -> Self:
        passes: Counter[str] = Counter()
        steps = [step for step in record.steps if step.stage is Stage.COMPILE]
        cached = COMPILE_TIME.name not in record.figures and any(step.cached for step in steps)
        if not cached:
            for step in steps:
                passes.update(step.passes)
        rounded = {name: round(seconds, 2) for name, seconds in passes.items()}
        return cls(record.figures, record.kernels, rounded, host_of(record), cached)


@dataclass(frozen=True)
class KernelRise:
    """A kernel whose part in a metric grew."""

    pair: KernelPair
    old: int
    new: int


@dataclass(frozen=True)
class PassRise:
    name: str
    old_seconds: float
    new_seconds: float


@dataclass(frozen=True)
class Regression:
    """A metric that got worse, and what lies behind that, the largest rise first."""

    change: MetricChange
    kernels: list[KernelRise]
    passes: list[PassRise]


@dataclass
class ProgramComparison:
    changes: list[MetricChange] = field(default_factory=list)
    """The exact metrics that differ, and the compile costs that differ beyond their noise."""
    regressions: list[Regression] = field(default_factory=list)
    lost: list[Metric] = field(default_factory=list)
    """Exact metrics that only the old side has. Each is an error: it could hide a regression."""
    lacking: list[Metric] = field(default_factory=list)
    """Metrics that only the new side has."""
    cost_unjudged: str | None = None
    """Why the compile cost was not judged."""

    @property
    def red(self) -> bool:
        return bool(self.regressions or self.lost)

    @property
    def cost_regressed(self) -> bool:
        return any(regression.change.metric.compile_cost for regression in self.regressions)


def compare_programs(old: ProgramFacts, new: ProgramFacts) -> ProgramComparison:
    found = ProgramComparison()
    if old.cached or new.cached:
        found.cost_unjudged = FROM_THE_CACHE
    elif COMPILE_TIME.name in old.figures and old.host != new.host:
        found.cost_unjudged = OTHER_HARDWARE
    pairs = match_kernels(old.kernels, new.kernels) if old.kernels and new.kernels else []
    for metric in program_metrics():
        before, after = old.figures.get(metric.name), new.figures.get(metric.name)
        if metric.compile_cost and found.cost_unjudged:
            continue
        if before is not None and after is not None:
            _judge(found, MetricChange(metric, before, after), pairs, old, new)
        elif after is not None:
            found.lacking.append(metric)
        elif before is not None and not metric.compile_cost:
            found.lost.append(metric)
    return found


def kernel_rises(metric: Metric, pairs: Sequence[KernelPair]) -> list[KernelRise]:
    """Return the kernels whose part in the metric grew, the largest rise first."""

    def part(kernel: Kernel | None) -> int:
        return int(metric.of_kernel(kernel) or 0) if kernel and metric.of_kernel else 0

    parts = [KernelRise(pair, part(pair.old), part(pair.new)) for pair in pairs]
    return sorted((p for p in parts if p.new > p.old), key=lambda rise: rise.old - rise.new)


def _judge(
    found: ProgramComparison,
    change: MetricChange,
    pairs: Sequence[KernelPair],
    old: ProgramFacts,
    new: ProgramFacts,
) -> None:
    metric = change.metric
    if change.exceeds(metric.slack if metric.compile_cost else 0):
        found.changes.append(change)
    kernels = kernel_rises(metric, pairs)
    # One kernel that stops spilling must not hide another that starts.
    one_began = metric.per_kernel and any(rise.pair.old and not rise.old for rise in kernels)
    if change.is_regression or one_began:
        passes = _pass_rises(old.passes, new.passes) if metric is COMPILE_TIME else []
        found.regressions.append(Regression(change, kernels, passes))


def _pass_rises(old: Mapping[str, float], new: Mapping[str, float]) -> list[PassRise]:
    times = [PassRise(name, old.get(name, 0), seconds) for name, seconds in new.items()]
    grown = [t for t in times if t.new_seconds > (1 + COMPILE_TIME.slack) * t.old_seconds]
    return sorted(grown, key=lambda rise: rise.old_seconds - rise.new_seconds)
