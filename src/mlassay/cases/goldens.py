"""Golden values: limits on a test's figures that its author wrote down, and how it is timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from mlassay.metrics import Metric

DEFAULT_TIME_FACTOR = 1.1

Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Golden:
    """The test fails if its figure is over `value` times `factor`."""

    metric: Metric
    value: float
    origin: str
    """The key and the file to edit."""
    factor: float = 1.0


@dataclass(frozen=True)
class TimingRule:
    """For a test that is timed once, in its author's way, in place of being run and compared."""

    statistic: Literal["minimum", "mean", "first"]
    """Which figure of the timer's repetitions counts."""
    flags: tuple[str, ...] = ()
    """For the stack's timer."""
    needs_golden: bool = False
    """It fails under a config that gives it no golden time."""

    def time_of(self, repetitions_ms: Sequence[float]) -> float:
        match self.statistic:
            case "minimum":
                return min(repetitions_ms)
            case "mean":
                return fmean(repetitions_ms)
            case "first":
                return repetitions_ms[0]
