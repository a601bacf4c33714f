"""How a config quantizes one case, in enough detail to simulate it one node at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mlassay.cases.calibration import Sample

Range = tuple[float, float]
"""The least and the greatest value that a tensor's int8 levels must cover."""


@dataclass(frozen=True, kw_only=True)
class Int8Plan:
    """The defaults are the plainest scheme: one symmetric scale for each operand of a product."""

    samples: Sequence[Sample]
    """The calibration samples. There are none if a table gives the ranges."""
    ranges: Mapping[str, Range] | None = None
    """What the stack's calibration found. None stands for the extremes over the samples."""
    operators: Collection[str] = ("Conv", "Gemm", "MatMul")
    symmetric: bool = True
    """Activations have no zero point. Weights never have one."""
    per_channel: bool = False
    rounds_in_place: bool = False
    """A node's result is rounded too, and every reader of a rounded tensor gets its rounding."""
    float_nodes: Collection[str] = ()
