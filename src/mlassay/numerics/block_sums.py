"""Figures that every element of a large output feeds, for a reference that keeps only a sample.

The flattened output is cut into blocks, one from each sampled element to the next. Each element
gets a sign from a hash of its position, and each block is summed. The signs reveal elements
that have moved within a block, which a plain sum would not.
"""

from dataclasses import dataclass

import numpy as np

from mlassay.numerics.element_types import Tensor

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class BlockSums:
    """What the blocks of one output must add up to."""

    sums: Tensor
    bounds: Tensor
    """How far each sum may be off."""
    masks: Tensor | None = None
    """The flattened output's infinities, NaN and huge fills, with zeros elsewhere.

    One of them would drown its block, so they are left out of the sums and compared one by one.
    """


def signs_at(positions: Tensor) -> Tensor:
    """Return 1 or -1 for each flat position. Stored sums depend on this, so it cannot change."""
    mixed = positions.astype(np.uint64) * _GOLDEN_RATIO
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
    signs: Tensor = 1.0 - 2.0 * (mixed >> np.uint64(63))
    return signs


def signed_sums(values: Tensor, length: int, start: int = 0) -> Tensor:
    """Sum blocks of `length` flat values, the first of which is at the position `start`."""
    signed = values * signs_at(np.arange(start, start + values.size))
    sums: Tensor = np.add.reduceat(signed, np.arange(0, values.size, length))
    return sums
