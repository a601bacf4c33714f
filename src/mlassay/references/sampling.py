"""Keeping some elements of a large output's check, and sums of all (`numerics/block_sums.py`)."""

from dataclasses import replace

import numpy as np

from mlassay.numerics.block_sums import BlockSums, signed_sums
from mlassay.numerics.compare import Reference, masks_in
from mlassay.references.precisions import float_info
from mlassay.references.proof import allowed_errors, wide_values


def sampled(check: Reference, step: int) -> Reference:
    """Keep every `step`-th element of a whole check, and the sums of the blocks between them."""
    if step == 1:
        return check
    tightening = None if check.tightening is None else check.tightening[::step]
    values = check.values.ravel()[::step]
    blocks = _block_sums(check, step)
    return replace(check, values=values, tightening=tightening, sample_step=step, blocks=blocks)


def _block_sums(check: Reference, length: int) -> BlockSums:
    """A sum's bound is the sum of its elements' bounds, so a wrong sum proves a wrong element.

    A tighter one would fail a stack whose whole row is off by nearly the bound, as a mean can be.
    """
    values = wide_values(check)
    stored_as = np.promote_types(check.values.dtype, np.float32)
    is_mask = masks_in(values) | (np.abs(values) == float(float_info(check.dtype).max))
    sums = signed_sums(np.where(is_mask, 0, values), length)
    allowed = np.where(is_mask, 0, allowed_errors(check))
    bounds = np.add.reduceat(allowed, np.arange(0, values.size, length))
    bounds += np.abs(sums - sums.astype(stored_as))
    fractions, exponents = np.frexp(bounds)
    bounds = np.ldexp(np.ceil(fractions * 32) / 32, exponents)  # Few digits compress well.
    masks = np.where(is_mask, values, 0).astype(stored_as) if is_mask.any() else None
    return BlockSums(sums.astype(stored_as), bounds, masks)
