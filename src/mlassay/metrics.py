"""The table of metrics. Gates, comparisons, history and bisection all go by its rows.

To add a metric, add a row to `METRICS`, and have a back end put its figure into
`Program.metrics` under the row's name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

from mlassay.kernels import Kernel


class Unit(StrEnum):
    COUNT = "count"
    BYTES = "bytes"
    MILLISECONDS = "ms"
    SECONDS = "s"
    RATIO = "ratio"
    PERCENT = "%"
    DECIBELS = "dB"
    SIMILARITY = ""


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
    """It is noisy and comes from running, so a benchmark measures it in many processes."""
    compile_cost: bool = False
    """It is noisy and depends on the compiling host. A compile from the cache has no figure."""
    floor: float = 0.0
    """A change of no more than this, in its unit, never counts."""
    heading: str = ""
    """Its column's name, if that is not its label."""
    of_kernel: Callable[[Kernel], int | None] | None = None
    """One kernel's part in it, by which a report names the kernels behind a change."""
    per_kernel: bool = False
    """It is the sum of its kernels' parts, and a kernel that gets worse is a regression itself."""
    tradable: bool = False
    """A compiler may give some of it for a gain in another metric. That is no regression."""
    proves_gain: bool = True
    """A better figure alone shows a better program. Code that got smaller may well be slower."""
    of_outputs: bool = False
    """It is measured against the float model, on the samples of a row of a model list."""

    @property
    def title(self) -> str:
        return self.heading or self.label.replace("-", " ").capitalize()


TIME = Metric("ms", "time", Unit.MILLISECONDS, slack=0.03, sampled=True)
DISPATCHES = Metric(
    "dispatch_count",
    "dispatches",
    Unit.COUNT,
    of_kernel=lambda kernel: kernel.launches,
    tradable=True,
)
# A binary holds names and padding, which move a little with every release.
SIZE = Metric(
    "binary_bytes",
    "size",
    Unit.BYTES,
    slack=0.02,
    heading="Binary size",
    of_kernel=lambda kernel: kernel.code_bytes,
    tradable=True,
    proves_gain=False,
)
# Some stacks keep the weights in the binary and some beside it. This one is alike for all.
SIZE_WITH_WEIGHTS = Metric(
    "bytes_with_weights",
    "size-with-weights",
    Unit.BYTES,
    slack=0.02,
    tradable=True,
    proves_gain=False,
)
PLANNED_MEMORY = Metric("planned_bytes", "planned-memory", Unit.BYTES, slack=0.1, floor=1 << 20)
SPILLS = Metric(
    "spilled_registers",
    "spills",
    Unit.COUNT,
    of_kernel=lambda kernel: kernel.vector_spills,
    per_kernel=True,
)
WITHOUT_MATRIX_CORES = Metric(
    "kernels_without_matrix_cores",
    "without-matrix-cores",
    Unit.COUNT,
    of_kernel=lambda kernel: kernel.lacks_matrix_cores,
    per_kernel=True,
)
TUNED = Metric(
    "tuned_kernels",
    "tuned-kernels",
    Unit.COUNT,
    worse=Direction.LOWER,
    of_kernel=lambda kernel: kernel.tuned,
    per_kernel=True,
    proves_gain=False,
)
COMPILE_TIME = Metric(
    "compile_cpu_seconds",
    "compile-time",
    Unit.SECONDS,
    slack=0.25,
    compile_cost=True,
    floor=0.25,
    heading="Compile CPU time",
)
COMPILE_MEMORY = Metric(
    "compile_peak_bytes",
    "compile-memory",
    Unit.BYTES,
    slack=0.25,
    compile_cost=True,
    floor=32 << 20,
)
RUN_MEMORY = Metric(
    "run_peak_bytes", "run-memory", Unit.BYTES, slack=0.25, sampled=True, floor=64 << 20
)
UNVERIFIED_TIME = replace(TIME, name="unverified_ms", label="unverified-time")
"""In a history: times of wrong output, and unchecked times of what other nights verified."""

_accuracy = partial(Metric, worse=Direction.LOWER, slack=0.02, of_outputs=True)
TOP_1 = _accuracy("top_1", "top-1", Unit.PERCENT, heading="Top-1 agreement")
TOP_5 = _accuracy("top_5", "top-5", Unit.PERCENT, heading="Top-5 agreement")
NEXT_TOKEN = _accuracy("next_token", "next-token", Unit.PERCENT, heading="Next-token agreement")
COSINE = _accuracy("cosine", "cosine", Unit.SIMILARITY, slack=0.002, heading="Cosine similarity")
PSNR = _accuracy("psnr_db", "psnr", Unit.DECIBELS, slack=0.05, heading="PSNR")
ACCURACY = [TOP_1, TOP_5, NEXT_TOKEN, COSINE, PSNR]

METRICS = [
    TIME,
    DISPATCHES,
    SIZE,
    SIZE_WITH_WEIGHTS,
    PLANNED_MEMORY,
    SPILLS,
    WITHOUT_MATRIX_CORES,
    TUNED,
    COMPILE_TIME,
    COMPILE_MEMORY,
    RUN_MEMORY,
    *ACCURACY,
]

Figures = Mapping[str, float]
"""What was measured, by the metrics' names."""


def program_metrics() -> list[Metric]:
    """Return the metrics that a compile gives, without running anything."""
    return [metric for metric in METRICS if not (metric.sampled or metric.of_outputs)]


def kernel_figures(kernels: Sequence[Kernel]) -> dict[str, float]:
    """Sum the metrics that are judged kernel by kernel, if every kernel has its part."""
    figures: dict[str, float] = {}
    for metric in METRICS:
        if metric.per_kernel and metric.of_kernel and kernels:
            parts = list(map(metric.of_kernel, kernels))
            if None not in parts:
                figures[metric.name] = sum(filter(None, parts))
    return figures


@dataclass(frozen=True)
class MetricChange:
    metric: Metric
    old: float
    new: float

    def exceeds(self, slack: float) -> bool:
        """Tell whether it moved, in either direction, by more than this share and the floor."""
        return abs(self.new - self.old) > max(slack * abs(self.old), self.metric.floor)

    @property
    def worsened(self) -> bool:
        if self.metric.worse is Direction.HIGHER:
            return self.new > self.old
        return self.new < self.old

    @property
    def is_regression(self) -> bool:
        return self.worsened and self.exceeds(self.metric.slack)

    @property
    def is_gain(self) -> bool:
        """Whether the way back would be a regression."""
        return MetricChange(self.metric, self.new, self.old).is_regression
