"""Proving that a check can fail: planting faults in its reference, and naming those that pass."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlassay.numerics.compare import Reference, compare_values, masks_in, norm
from mlassay.numerics.element_types import Tensor, is_integer
from mlassay.references.bounds import INT8_PRECISIONS, allowed_errors, axis_indices

ZEROS = "all zeros"
_SMALL_SHARE = 0.1
_THIN = 4
"""A slice with fewer values than this may be near zero by chance."""
_INDICES_SHOWN = 4


def accepted_faults(check: Reference, precision: str) -> list[str]:
    """Name the faults of the whole output that would pass. Each leaves the masks as they are."""
    values = check.values
    if is_integer(check.dtype):
        wrong = {ZEROS: np.zeros_like(values)}
    else:
        factor, scaled = 1.05, "a 5% scale"
        if precision in INT8_PRECISIONS:
            factor, scaled = 0.5, "half the values"
        masks = masks_in(values)
        live = np.where(masks, 0, values)
        wrong = {ZEROS: np.where(masks, values, 0), scaled: np.where(masks, values, live * factor)}
    if (squeezed := values.squeeze()).ndim > 1 and check.tolerance.unordered_axis is None:
        wrong["a transposed output"] = squeezed.swapaxes(-1, -2).reshape(values.shape)
    stored = replace(check, shape=values.shape, sample_step=1)
    return [
        what
        for what, answer in wrong.items()
        if not np.array_equal(answer, values) and compare_values(answer, stored).matches
    ]


def blind_spots(check: Reference) -> Iterator[str]:
    """Name the parts of a floating-point output that could be lost without failing the check.

    The parts are the slices along each axis, so every row and every channel, and the smallest tenth
    of the values. Each in turn is set to zero. A slice that is zero already, or has so few values
    that it may be near zero by chance, is moved by the median size of the output's values.
    """
    if is_integer(check.dtype):
        return
    values = check.values.ravel()
    live = ~masks_in(values)
    sizes = np.abs(values[live]).astype(np.float64)
    if not sizes.any():
        return
    allowed = allowed_errors(check)[live]
    median = np.median(sizes[sizes > 0])
    for axis, slices in axis_indices(check.shape, np.flatnonzero(live) * check.sample_step):
        counts = np.bincount(slices)
        needs_moving = (counts < _THIN) | (np.bincount(slices, sizes) == 0)
        faults = np.where(needs_moving[slices], np.maximum(sizes, median), sizes)
        missed = np.flatnonzero((counts > 0) & ~_caught(faults, slices, allowed, check))
        if missed.size:
            shown = ", ".join(map(str, missed[:_INDICES_SHOWN]))
            more = ", ..." if missed.size > _INDICES_SHOWN else ""
            share = f"{missed.size:,} of {check.shape[axis]:,}"
            yield f"{share} slices along axis {axis} ({shown}{more})"
    largest_small = np.quantile(sizes[sizes > 0], _SMALL_SHARE)
    faults = np.where(sizes <= largest_small, sizes, 0.0)
    if not _caught(faults, np.zeros(sizes.size, int), allowed, check)[0]:
        yield f"the smallest tenth of the values (up to {largest_small:.2g})"


def proven(check: Reference, precision: str) -> Reference:
    """Return the check with every fault that it cannot see written into its tolerance."""
    notes = [
        *check.tolerance.unchecked,
        *(f"{fault} would pass" for fault in accepted_faults(check, precision)),
        *(f"{part} could be lost unseen" for part in blind_spots(check)),
    ]
    tolerance = check.tolerance.model_copy(update={"unchecked": tuple(dict.fromkeys(notes))})
    return replace(check, tolerance=tolerance)


def _caught(faults: Tensor, parts: Tensor, allowed: Tensor, check: Reference) -> Tensor:
    """Tell for each part whether the check fails when only that part is off by `faults`."""
    caught: Tensor = np.bincount(parts, faults > allowed) > 0
    if check.tolerance.relative_l2 is not None:
        sizes = np.abs(check.values).astype(np.float64)
        whole = norm(sizes[sizes < (check.tolerance.saturates_at or np.inf)])
        caught |= np.sqrt(np.bincount(parts, (faults / whole) ** 2)) > check.tolerance.relative_l2
    return caught
