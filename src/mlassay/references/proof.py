"""The proof of a check: faults are planted in its reference, and must make it fail.

Where one passes, `proven` bounds a gain as well (`numerics/gains.py`). If that does not help, it
notes the fault in the tolerance, and the test then runs unchecked.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlassay.errors import UnfitError
from mlassay.numerics import gains
from mlassay.numerics.block_sums import BlockSums, signs_at
from mlassay.numerics.compare import Reference, compare_values, masks_in, norm, without_masks
from mlassay.numerics.element_types import Tensor, is_integer
from mlassay.references.precisions import (
    COARSE_PRECISIONS,
    least_error_at,
)

Checks = dict[str, Reference]
"""By the name of an output."""
ZEROS = "all zeros"
SCALE_FAULT = 0.05
_TILE_ELEMENTS = 32 * 32
_FEWEST_BLOCKS = 16
"""In a stretch of a sampled output. Fewer sums may all be small by chance."""
_THIN = 4
"""A slice with fewer values than this may be near zero by chance."""
_INDICES_SHOWN = 4


class UselessCheckError(UnfitError):
    """A check would pass an output of zeros."""


def proven(check: Reference, precision: str) -> Reference:
    """Return the check with every fault that it cannot see written into its tolerance.

    This replaces an earlier proof, so call it again after changing or sampling the reference.
    """
    faults, spots = accepted_faults(check, precision), _blind_spots(check, precision)
    needed = set(spots)
    # An 8-bit check need only catch half the values, but it catches a 5% scale where it can.
    if faults or (precision in COARSE_PRECISIONS and accepted_faults(check, "")):
        needed.add(gains.WHOLE)
    helping = {name: bound for name, bound in check.spare_gains.items() if name in needed}
    if helping and ZEROS not in faults:  # Noise as large as the values leaves nothing to mend.
        check = with_tolerance(check, gains=check.tolerance.gains | helping)
        faults, spots = accepted_faults(check, precision), _blind_spots(check, precision)
    # The notes of integers say which of them may move, and do not come from a proof.
    notes = list(check.tolerance.unchecked) if is_integer(check.dtype) else []
    notes += [f"{fault} would pass" for fault in faults]
    notes += [f"errors in {part} are not detected" for part in spots.values()]
    return with_tolerance(check, unchecked=tuple(dict.fromkeys(notes)))


def with_tolerance(check: Reference, **keys: Any) -> Reference:
    return replace(check, tolerance=check.tolerance.model_copy(update=keys))


def accepted_faults(check: Reference, precision: str) -> list[str]:
    """Name the faults of the whole output that would pass."""
    check = check.folded()
    stored = replace(check, shape=check.values.shape, sample_step=1, blocks=None)
    accepted = []
    for fault, answer in _gross_faults(check, precision):
        if compare_values(answer, stored).matches and _differs(answer, check.values):
            accepted.append(fault)
        del answer  # It is as large as the output, and so is the next one.
    return accepted


def _differs(one: Tensor, other: Tensor) -> bool:
    """`np.array_equal` would copy both to leave out their NaNs."""
    return bool(((one != other) & ~(np.isnan(one) & np.isnan(other))).any())


def _gross_faults(check: Reference, precision: str) -> Iterator[tuple[str, Tensor]]:
    """Yield wrong answers with their names. Zeros and scales leave the masks as they are."""
    values = check.values
    if is_integer(check.dtype):
        yield ZEROS, np.zeros_like(values)
    else:
        masks = masks_in(values)
        yield ZEROS, np.where(masks, values, 0)
        if precision in COARSE_PRECISIONS:
            yield "half the values", _scaled(values, 0.5, masks)
        else:
            yield "a 5% scale", _scaled(values, 1 + SCALE_FAULT, masks)
    squeezed = values.squeeze()
    if squeezed.ndim > 1 and check.tolerance.unordered_axis is None:
        yield "a transposed output", squeezed.swapaxes(-1, -2).reshape(values.shape)


def _scaled(values: Tensor, factor: float, masks: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        scaled = np.asarray(values * factor)
    np.copyto(scaled, values, where=masks)
    return scaled


def blind_spots(check: Reference, precision: str = "") -> list[str]:
    """Name the parts of a floating-point output that could be lost without failing the check.

    The parts are the slices along each axis, so every row and every channel, the smallest tenth
    of the values, and in a sampled output each stretch as large as a 32x32 tile. Each in turn is
    set to zero. A slice that is zero already in this precision, or has so few stored values that
    it may be near zero by chance, is moved by the median size of the output's values.
    """
    return list(_blind_spots(check, precision).values())


def _blind_spots(check: Reference, precision: str) -> dict[str, str]:
    """Describe them by the name of the gain that could reveal them."""
    if is_integer(check.dtype):
        return {}
    values = check.values.ravel()
    live = ~masks_in(values)
    sizes = np.abs(values[live]).astype(np.float64)
    if not sizes.any():
        return {}
    allowed, fitted, spots = allowed_errors(check)[live], _parts_with_gains(check), {}
    median = np.median(sizes[sizes > 0])
    is_held = sizes > least_error_at(check, precision)
    for axis, slices in gains.axis_indices(check.shape, np.flatnonzero(live) * check.sample_step):
        name, count = gains.axis_name(axis), check.shape[axis]
        counts = np.bincount(slices, minlength=count)
        needs_moving = (counts < _THIN) | (np.bincount(slices, is_held, count) == 0)
        faults = np.where(needs_moving[slices], np.maximum(sizes, median), sizes)
        caught = np.flatnonzero(_caught(faults, slices, allowed, check))
        missed = np.setdiff1d(np.flatnonzero(counts), [*caught, *fitted.get(name, ())])
        if check.blocks and needs_moving.any():
            present, seen = _slices_in_sums(check, check.blocks, axis, median)
            missed = np.union1d(missed, np.intersect1d(present, np.flatnonzero(counts == 0)))
            missed = np.setdiff1d(missed, seen[needs_moving[seen]])
        if missed.size:
            spots[name] = f"{missed.size:,} of {count:,} slices along {name} ({_listed(missed)})"
    largest_small = np.quantile(sizes[sizes > 0], gains.SMALL_SHARE)
    faults = np.where(sizes <= largest_small, sizes, 0.0)
    by_gain = len(fitted.get(gains.SMALLEST, ())) > 0
    if not by_gain and not _caught(faults, np.zeros(sizes.size, int), allowed, check)[0]:
        spots[gains.SMALLEST] = f"the smallest 10% of the values (up to {largest_small:.2g})"
    if check.blocks:
        if (starts := _stretches_missed(check, check.blocks)).size:
            spots["stretches"] = f"{starts.size:,} stretches of elements (from {_listed(starts)})"
        if _accepts_samples_alone(check, check.blocks):
            spots["unsampled"] = "the elements between the samples"
    return spots


def _listed(indices: Tensor) -> str:
    shown = ", ".join(map(str, indices[:_INDICES_SHOWN]))
    return f"{shown}, ..." if indices.size > _INDICES_SHOWN else shown


def _parts_with_gains(check: Reference) -> dict[str, Tensor]:
    """Return, by the name of each bounded gain, the parts whose loss it catches."""
    if not (bounds := check.tolerance.gains):
        return {}
    exact, caught = without_masks(check.values).real, {}
    for name, parts in gains.partitions(exact, check.shape, check.sample_step):
        if name in bounds:
            lost = gains.fit(np.zeros_like(exact), exact, parts)
            caught[name] = np.flatnonzero(np.abs(lost.gain_error) > bounds[name])
    return caught


def _slices_in_sums(
    check: Reference, blocks: BlockSums, axis: int, shift: float
) -> tuple[Tensor, Tensor]:
    """Return the slices that feed a sum, and those that put one out of bounds when shifted."""
    positions = np.arange(math.prod(check.shape))
    if blocks.masks is not None:
        positions = positions[blocks.masks == 0]
    slices = positions // math.prod(check.shape[axis + 1 :]) % check.shape[axis]
    keys = positions // check.sample_step * check.shape[axis] + slices
    pairs, pair_of = np.unique(keys, return_inverse=True)
    block_of, slice_of = np.divmod(pairs, check.shape[axis])
    changes = shift * np.abs(np.bincount(pair_of, signs_at(positions)))
    return np.unique(slice_of), np.unique(slice_of[changes > blocks.bounds[block_of]])


def _stretches_missed(check: Reference, blocks: BlockSums) -> Tensor:
    """Return the first flat position of each stretch of blocks that could be zeros."""
    length = check.sample_step
    count = max(blocks.sums.size // max(_TILE_ELEMENTS // length, _FEWEST_BLOCKS), 1)
    stretches = np.arange(blocks.sums.size) * count // blocks.sums.size
    sizes = np.abs(blocks.sums)
    off = (sizes > blocks.bounds) | (np.abs(without_masks(check.values)) > allowed_errors(check))
    missed = (np.bincount(stretches, off) == 0) & (np.bincount(stretches, sizes) > 0)
    starts: Tensor = np.searchsorted(stretches, np.flatnonzero(missed)) * length
    return starts


def _accepts_samples_alone(check: Reference, blocks: BlockSums) -> bool:
    """Tell whether the sums would pass with zeros for every element that is not sampled."""
    signs = signs_at(np.arange(blocks.sums.size) * check.sample_step)
    changes = np.abs(blocks.sums - signs * without_masks(check.values))
    return bool(changes.any() and (changes <= blocks.bounds).all())


def _caught(faults: Tensor, parts: Tensor, allowed: Tensor, check: Reference) -> Tensor:
    """Tell for each part whether the check fails when only that part is off by `faults`."""
    caught: Tensor = np.bincount(parts, faults > allowed) > 0
    if check.tolerance.relative_l2 is not None:
        sizes = np.abs(check.values).astype(np.float64)
        whole = norm(sizes[sizes < (check.tolerance.saturates_at or np.inf)])
        caught |= np.sqrt(np.bincount(parts, (faults / whole) ** 2)) > check.tolerance.relative_l2
    return caught


def refuse_useless_outputs(
    outputs: Mapping[str, Tensor], origin: object, given: Sequence[Tensor]
) -> None:
    """NaN is a result to check only if the `given` inputs or expected outputs hold it too."""
    for name, values in outputs.items():
        if np.isnan(values).any() and not any(np.isnan(tensor).any() for tensor in given):
            raise UnfitError(f"'{name}' of {origin} holds NaN; it needs other inputs")
    if not any(values.any() for values in outputs.values()):
        raise UnfitError(f"{origin} gives only zeros; it needs other inputs")


def refuse_useless_checks(checks: Checks, precision: str, origin: object) -> None:
    for name, check in checks.items():
        if ZEROS in accepted_faults(check, precision):
            raise UselessCheckError(
                f"'{name}' of {origin} depends so much on rounding that zeros would "
                f"pass its check, with these inputs. Its tolerance: {check.tolerance.basis}"
            )


def allowed_errors(check: Reference) -> Tensor:
    """Return how far each element of a floating-point reference may be off, flattened."""
    sizes = np.abs(wide_values(check))
    sizes[~np.isfinite(sizes)] = 0.0
    allowed: Tensor = check.tolerance.atol * check.atol_shares() + check.tolerance.rtol * sizes
    return allowed


def wide_values(check: Reference) -> Tensor:
    return check.values.ravel().astype(np.promote_types(check.values.dtype, np.float64))
