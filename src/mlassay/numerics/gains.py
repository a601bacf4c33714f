"""The gain of a result over its reference, in parts of an output that noise would otherwise hide.

Within a part, the result is fitted as `gain * reference` by least squares. Noise averages out of
the gain and a fault does not: a lost part has a gain of 0, however small its values are.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlassay.numerics.element_types import Shape, Tensor

WHOLE, SMALLEST = "whole", "smallest"
SMALL_SHARE = 0.1
STANDARD_ERRORS = 8
"""Noise moves the gain of the fewest values so far less than once in a million."""
_FEWEST_VALUES = 16


@dataclass(frozen=True)
class GainFit:
    """For each part of an output. One with too few values to fit has zeros throughout."""

    size: Tensor
    """The root mean square of the reference."""
    relative_l2: Tensor
    gain_error: Tensor
    """The gain, less one."""
    standard_error: Tensor
    """Of the gain, from the scatter of this result about the fit."""


def axis_name(axis: int) -> str:
    return f"axis {axis}"


def axis_indices(shape: Shape, positions: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each axis that has several indices, and the index along it of each flat position."""
    stride = 1
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            yield axis, positions // stride % shape[axis]
        stride *= shape[axis]


def partitions(expected: Tensor, shape: Shape, step: int) -> Iterator[tuple[str, Tensor]]:
    """Yield each way to divide flat values into parts: its name, and each value's part or -1.

    Zeros are in no part, and masks must be given as zeros.
    """
    sizes = np.abs(expected)
    live = sizes > 0
    if not live.any():
        return
    yield WHOLE, np.where(live, 0, -1)
    yield SMALLEST, np.where(live & (sizes <= np.quantile(sizes[live], SMALL_SHARE)), 0, -1)
    for axis, indices in axis_indices(shape, np.arange(expected.size) * step):
        yield axis_name(axis), np.where(live, indices, -1)


def fit(actual: Tensor, expected: Tensor, parts: Tensor) -> GainFit:
    """Fit flat, real values within each of their parts."""
    inside = parts >= 0
    parts, scale = parts[inside], np.abs(expected).max()  # Keeps the squares in range.
    wanted = expected[inside] / scale
    error = actual[inside] / scale - wanted
    counts, power = np.bincount(parts), np.bincount(parts, wanted**2)
    fitted = (counts >= _FEWEST_VALUES) & (power > 0)
    size = np.where(fitted, scale * np.sqrt(power / counts.clip(1)), 0.0)
    power[~fitted] = np.inf
    gain_error = np.bincount(parts, error * wanted) / power
    squared_error = np.bincount(parts, error**2) / power
    scatter = (squared_error - gain_error**2).clip(0) / (counts - 1).clip(1)
    return GainFit(size, np.sqrt(squared_error), gain_error, np.sqrt(scatter))
