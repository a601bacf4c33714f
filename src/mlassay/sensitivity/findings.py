"""What `mlassay sensitivity` finds, which is also the form of its JSON."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from mlassay.numerics.compare import masks_in
from mlassay.numerics.element_types import Tensor, is_integer
from mlassay.records import Stored

OUTLIER_FACTOR = 6
"""A value is an outlier beyond so many times its tensor's RMS, as normal values never are."""

Role = Literal["input", "weight", "result"]


class OutputCost(Stored):
    """How far one output is from its reference. Integers have only `share_different`."""

    name: str
    relative_l2: float | None = None
    cosine: float | None = None
    share_different: float | None = None


class TensorProfile(Stored):
    """The values of one tensor, over the calibration samples."""

    name: str
    role: Role
    low: float
    high: float
    peak_to_rms: float
    outlier_share: float


class NodeHarm(Stored):
    name: str
    operator: str
    error: float
    """The model's error with only this node in int8."""
    tensors: list[TensorProfile]
    """Those that are rounded for it, starting with the one whose peak stands out most."""


class Remedy(Stored):
    """What to change for a target."""

    target: float
    per_channel: bool = False
    """Weights get a scale for each channel, which the config did not give them."""
    float_nodes: list[str]
    outputs: list[OutputCost]
    """With those changes."""
    config_file: str | None = None
    obstacle: str | None = None
    """Why no config was written."""


class Sensitivity(Stored):
    file_format: Literal["mlassay_sensitivity_v1"] = "mlassay_sensitivity_v1"
    case: str
    config: str
    measured: bool
    """The outputs' errors come from the config's own stack, and not from the simulation."""
    calibration_samples: int
    outputs: list[OutputCost]
    simulated_error: float
    """With every node in int8. The nearer the stack's error, the more the ranking is worth."""
    per_channel_error: float | None = None
    """The same with a scale for each channel of a weight, unless the config has that already."""
    nodes: list[NodeHarm]
    """Worst first."""
    remedy: Remedy | None = None
    warnings: list[str] = []


def cost_of(name: str, actual: Tensor, expected: Tensor) -> OutputCost:
    """Masks are left out: their huge values would hide all others."""
    actual, expected = actual.ravel(), expected.ravel()
    if actual.size != expected.size:
        return OutputCost(name=name, relative_l2=math.inf, cosine=0)
    if is_integer(expected.dtype):
        different = np.count_nonzero(actual != expected)
        return OutputCost(name=name, share_different=different / max(actual.size, 1))
    counted = ~masks_in(expected)
    actual, expected = actual[counted].astype(np.float64), expected[counted].astype(np.float64)
    if np.array_equal(actual, expected):
        return OutputCost(name=name, relative_l2=0, cosine=1)
    lengths = np.linalg.norm(actual) * np.linalg.norm(expected)
    with np.errstate(all="ignore"):
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        cosine = actual @ expected / lengths
    return OutputCost(
        name=name,
        relative_l2=float(np.nan_to_num(error, nan=math.inf, posinf=math.inf)),
        cosine=float(np.nan_to_num(cosine)),
    )


def worst_error(costs: Sequence[OutputCost]) -> float:
    """Return the largest relative L2 error or, with only integers, the largest share."""
    of_floats = [cost.relative_l2 for cost in costs if cost.relative_l2 is not None]
    return max(of_floats or [cost.share_different or 0.0 for cost in costs])
