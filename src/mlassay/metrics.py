"""The table of metrics. Gates, comparisons, history and bisection all go by its rows.

To add a metric, add a row to `METRICS`, and have a back end put its figure into
`Program.metrics` under the row's name.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum


class Unit(StrEnum):
    COUNT = "count"
    BYTES = "bytes"
    MILLISECONDS = "ms"


class Direction(StrEnum):
    HIGHER = "higher"
    LOWER = "lower"


@dataclass(frozen=True)
class Metric:
    name: str
    """Its key in stored files, which must never change."""
    label: str
    """What reports call it, and the value of `--by` that selects it."""
    unit: Unit
    worse: Direction = Direction.HIGHER
    slack: float = 0.0
    """The share by which it may get worse before that counts as a regression."""
    sampled: bool = False
    """It is noisy, so it is measured many times and judged by statistics."""


TIME = Metric("ms", "time", Unit.MILLISECONDS, slack=0.03, sampled=True)
DISPATCHES = Metric("dispatch_count", "dispatches", Unit.COUNT)
# A binary holds names and padding, which move a little with every release.
SIZE = Metric("binary_bytes", "size", Unit.BYTES, slack=0.02)

METRICS = [TIME, DISPATCHES, SIZE]

Figures = Mapping[str, float]
"""What was measured, by the metrics' names."""


def exact_metrics() -> list[Metric]:
    """Return the metrics for which one measurement is enough."""
    return [metric for metric in METRICS if not metric.sampled]


@dataclass(frozen=True)
class MetricChange:
    metric: Metric
    old: float
    new: float

    def exceeds(self, slack: float) -> bool:
        """Tell whether it moved, in either direction, by more than this share."""
        return abs(self.new - self.old) > slack * abs(self.old)

    @property
    def is_regression(self) -> bool:
        worsened = (self.new > self.old) == (self.metric.worse is Direction.HIGHER)
        return worsened and self.exceeds(self.metric.slack)


def changes_between(old: Figures, new: Figures) -> Iterator[MetricChange]:
    """Yield each exact metric that both sides have, if its figures differ."""
    for metric in exact_metrics():
        before, after = old.get(metric.name), new.get(metric.name)
        if before is not None and after is not None and before != after:
            yield MetricChange(metric, before, after)
