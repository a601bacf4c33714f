"""The one rule that turns the errors of right runs into a tolerance, and the proof of a check.

1. An engine samples `Errors`: from a rewritten ONNX graph, from PyTorch at two precisions, or from
   a program whose inputs were moved. `derive_check` does this for any list of runs.
2. `check_for` allows a multiple of those errors, and proves the result.
3. `proven` plants faults in the reference. Where one passes it bounds a gain as well
   (`numerics/gains.py`), and if that does not help, it notes the fault in the tolerance.
4. For a large output, `sampled` keeps some elements and the sums of all (`numerics/block_sums.py`).

One bound for a whole tensor lets its large values hide its small ones. So the elements are grouped
in several ways: by their index along each axis, and by their size. A group's bound is a multiple of
the largest error seen in it, and an element gets the tightest bound of the groups that it is in.
Groups are used, and not single elements, because a few runs say little about one element.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlassay.errors import UnfitError
from mlassay.numerics import gains
from mlassay.numerics.block_sums import BlockSums, signed_sums, signs_at
from mlassay.numerics.compare import Reference, compare_values, masks_in, norm, without_masks
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, is_integer
from mlassay.numerics.tolerance import Tolerance

Checks = dict[str, Reference]
"""By the name of an output."""

MARGIN = 4
"""How many times the largest error of the runs a stack may have."""
INT8_L2_MARGIN = 2
"""Quantization noise averages out over a tensor, and varies less between stacks than rounding."""
QUANTIZED = "quantized"
"""The precision of a graph that holds its own quantizers."""
CALIBRATED = ("int8", "fp8")
"""The precisions whose scales a config learns from samples."""
COARSE_PRECISIONS = (QUANTIZED, *CALIBRATED)
ZEROS = "all zeros"

_ENOUGH_ERRORS = 16
"""The largest of so many errors, times the margin, is exceeded about twice in a million."""
_COMPARABLE = 1 / 4
"""An error tells something of its group's largest if it is at least this share of it."""
_WORTHWHILE_TIGHTENING = 4
_TIGHTEST = 255
_SCALE_FAULT = 0.05
_WIDEST_GAIN = 0.9
"""A lost part is off by 1, so a wider bound on its gain would catch little."""
_RESOLUTIONS = {"int8": 1 / 127, "fp8": 2.0**-10, QUANTIZED: 2.0**-10}
"""Below this share of the largest value, a right stack may round all of a part one way."""
_TILE_ELEMENTS = 32 * 32
_THIN = 4
"""A slice with fewer values than this may be near zero by chance."""
_INDICES_SHOWN = 4


class UnstableError(ValueError):
    """Rounding changes an output in a way that no tolerance can cover."""


class UselessCheckError(UnfitError):
    """A check would pass an output of zeros."""


@dataclass(frozen=True)
class Errors:
    """How far right runs were from the reference of one floating-point output."""

    method: str
    """How the runs were made."""
    by_run: Tensor
    """For each run, a flat row of absolute errors. What `rtol` covers may be left out."""
    relative_l2: float
    rtol: float
    least: float
    """An error that any element may have, even if no run showed it."""
    saturates_at: float | None = None

    @property
    def largest(self) -> float:
        return float(self.by_run.max(initial=0.0))


def tolerance_for(errors: Errors, precision: str = "") -> Tolerance:
    """Return the bounds of a whole output, which every run passes with a margin."""
    largest, relative_l2 = errors.largest, errors.relative_l2
    l2_margin = INT8_L2_MARGIN if precision in COARSE_PRECISIONS else MARGIN
    return Tolerance(
        atol=two_digits(MARGIN * max(largest, errors.least)),
        rtol=two_digits(errors.rtol),
        relative_l2=two_digits(l2_margin * relative_l2),
        saturates_at=errors.saturates_at,
        basis=f"{MARGIN} times the largest error, {largest:.3g}, and {l2_margin} times the "
        f"relative L2 error, {relative_l2:.3g}, that come from {errors.method}.",
    )


def check_for(exact: Reference, errors: Errors, precision: str, *, by_element: bool) -> Reference:
    """Return the reference with its proven tolerance. `by_element` overwrites `errors.by_run`."""
    check = replace(exact, tolerance=tolerance_for(errors, precision))
    if by_element:
        check = replace(check, tightening=_tightening(errors, _sizes(check).reshape(check.shape)))
    return proven(check, precision)


def derive_check(
    name: str,
    dtype: np.dtype[Any],
    exact: Tensor,
    runs: Sequence[Tensor],
    precision: str,
    method: str,
    *,
    by_element: bool = True,
) -> Reference:
    """Return a proven check that all the runs pass. `method` says how they were made."""
    if any(run.shape != exact.shape for run in runs):
        raise UnstableError(f"'{name}' changes its shape after {method}")
    check = Reference(name, exact.shape, dtype, exact, Tolerance())
    if is_integer(dtype):
        return proven(_integer_check(check, runs, method), precision)
    errors = _errors_of(runs, check, precision, method)
    check = with_spare_gains(check, runs, precision)
    return check_for(check, errors, precision, by_element=by_element)


def _integer_check(check: Reference, runs: Sequence[Tensor], method: str) -> Reference:
    """An integer that rounding moved may move as far again. All others must match exactly."""
    moved = np.zeros(check.values.size)
    for run in runs:
        moved = np.maximum(moved, np.abs(run.astype(float) - check.values.astype(float)).ravel())
    if not moved.any():
        return check
    largest = int(moved.max())
    note = f"{np.count_nonzero(moved):,} of {moved.size:,} integers may be off by {largest}"
    tolerance = Tolerance(atol=largest, unchecked=(note,), basis=f"They move so after {method}.")
    tightening = np.where(moved > 0, 0, _TIGHTEST).astype(np.uint8)
    return replace(check, tolerance=tolerance, tightening=tightening)


def _errors_of(runs: Sequence[Tensor], check: Reference, precision: str, method: str) -> Errors:
    computed_in = _computed_in(check, precision)
    own, narrow = float_info(check.dtype), float_info(computed_in)
    step, limit = max(float(own.eps), float(narrow.eps)), min(float(own.max), float(narrow.max))
    exact = _wide_values(check)
    # A mask beyond the narrow type's range comes back as its least value, or as infinity.
    saturated = np.isfinite(exact) & (np.abs(exact) >= limit)
    if (saturated & ~masks_in(exact) & (np.abs(exact) != float(own.max))).any():
        raise UnstableError(f"'{check.name}' has values beyond ±{limit:g}, its type's range")
    saturates = saturated.any() or (np.isinf(exact).any() and computed_in != check.dtype)
    ordinary = np.isfinite(exact) & ~saturated
    exact[~ordinary] = 0.0
    sizes = np.abs(exact)

    with np.errstate(invalid="ignore"):
        errors = np.array([np.where(ordinary, np.abs(run.ravel() - exact), 0.0) for run in runs])
    if not np.isfinite(errors).all():
        raise UnstableError(f"'{check.name}' is not finite after {method}")
    relative_l2 = max(norm(row) for row in errors) / (norm(sizes) or 1.0)
    # rtol covers the mere rounding of a value that never changes, such as a mask of -1e9.
    errors[:, (errors == errors[0]).all(axis=0) & (errors[0] <= step / 2 * sizes)] = 0.0
    return Errors(
        method,
        errors,
        relative_l2=max(relative_l2, step / 2),  # A few values can all be exact by chance.
        rtol=step,
        least=_least_error_at(check, precision),
        saturates_at=limit if saturates else None,
    )


def _tightening(errors: Errors, sizes: Tensor) -> Tensor | None:
    """Say how much tighter than the largest error's each element's bound can be, if much at all."""
    largest = errors.largest
    if largest <= errors.least:
        return None
    bounds = _error_bounds(errors.by_run, sizes.ravel(), sizes.shape)
    bounds = np.clip(bounds, errors.least, largest)
    tightening: Tensor = np.minimum(2 * np.log2(largest / bounds), _TIGHTEST).astype(np.uint8)
    return tightening if tightening.max() >= _WORTHWHILE_TIGHTENING else None


def _error_bounds(errors: Tensor, sizes: Tensor, shape: Shape) -> Tensor:
    """Bound each element's error by its tightest group. `errors` has a row for each run."""
    exponents = np.frexp(sizes)[1]
    by_size = np.where(sizes > 0, exponents - exponents.min() + 1, 0)
    worst = errors.max(axis=0)
    # An error that repeats the last run's is no new evidence.
    errors[1:][errors[1:] == errors[:-1]] = 0.0
    # A ReLU's zero says nothing of the size of the value that it cut off.
    bounds = np.where(sizes > 0, _group_bounds(errors, worst, by_size), np.inf)
    for _, groups in gains.axis_indices(shape, np.arange(sizes.size)):
        bounds = np.minimum(bounds, _group_bounds(errors, worst, groups))
    return bounds


def _group_bounds(errors: Tensor, worst: Tensor, groups: Tensor) -> Tensor:
    """Return the largest error in each element's group, widened where few errors back it.

    The largest of a few errors can be small by chance. A group with no error at all sets no bound:
    a channel that a ReLU cut off may have been only just negative.
    """
    largest = np.zeros(groups.max() + 1)
    np.maximum.at(largest, groups, worst)
    comparable = (errors > _COMPARABLE * largest[groups]).sum(axis=0)
    evidence = np.bincount(groups, comparable)
    widening = np.maximum(_ENOUGH_ERRORS / np.maximum(evidence, 1), 1) ** 2
    bounds: Tensor = np.where(evidence > 0, largest * widening, np.inf)[groups]
    return bounds


def with_spare_gains(check: Reference, runs: Sequence[Tensor], precision: str) -> Reference:
    """Find the bounds on gains that all the runs keep with the margin.

    A float kernel's error may all point one way, as when it returns zero for a function's tail. So
    the bound is a multiple of the part's relative L2 error, which no error in its gain can exceed.
    Quantization noise does average out, so there it is a multiple of what is left in the gain.
    No bound is tighter than half the fault that it is there to catch.
    """
    if check.dtype.kind == "c":
        return check
    exact, least, spare = without_masks(check.values), _least_error_at(check, precision), {}
    for name, parts in gains.partitions(exact, check.shape, 1):
        fault = _SCALE_FAULT if name == gains.WHOLE else 1.0
        resolution = _RESOLUTIONS.get(precision, np.inf) * np.abs(exact).max()
        bound = fault / 2
        for run in runs:
            fit = gains.fit(run.ravel().astype(np.float64), exact, parts)
            unexplained = MARGIN * abs(fit.gain_error) - gains.STANDARD_ERRORS * fit.standard_error
            worst = MARGIN * np.maximum(fit.relative_l2, least / np.where(fit.size, fit.size, 1))
            bound = max(bound, float(np.where(fit.size > resolution, unexplained, worst).max()))
        if bound <= _WIDEST_GAIN * fault:
            spare[name] = two_digits(bound)
    return replace(check, spare_gains=spare)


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
        check = _with_tolerance(check, gains=check.tolerance.gains | helping)
        faults, spots = accepted_faults(check, precision), _blind_spots(check, precision)
    # The notes of integers say which of them may move, and do not come from a proof.
    notes = list(check.tolerance.unchecked) if is_integer(check.dtype) else []
    notes += [f"{fault} would pass" for fault in faults]
    notes += [f"errors in {part} are not detected" for part in spots.values()]
    return _with_tolerance(check, unchecked=tuple(dict.fromkeys(notes)))


def _with_tolerance(check: Reference, **keys: Any) -> Reference:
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
            yield "a 5% scale", _scaled(values, 1 + _SCALE_FAULT, masks)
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
    is_held = sizes > _least_error_at(check, precision)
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
    count = max(blocks.sums.size // max(_TILE_ELEMENTS // length, _ENOUGH_ERRORS), 1)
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
    values = _wide_values(check)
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


def allowed_errors(check: Reference) -> Tensor:
    """Return how far each element of a floating-point reference may be off, flattened."""
    sizes = np.abs(_wide_values(check))
    sizes[~np.isfinite(sizes)] = 0.0
    allowed: Tensor = check.tolerance.atol * check.atol_shares() + check.tolerance.rtol * sizes
    return allowed


def least_error(dtype: np.dtype[Any]) -> float:
    """Devices flush what is below the least normal number of f32, and f16 has few steps there."""
    subnormal = float(float_info(dtype).smallest_subnormal)
    return max(2 * subnormal, float(np.finfo(np.float32).smallest_normal))


def _computed_in(check: Reference, precision: str) -> np.dtype[Any]:
    return DTYPES.get("f16" if precision in CALIBRATED else precision, check.dtype)


def _least_error_at(check: Reference, precision: str) -> float:
    return max(least_error(check.dtype), least_error(_computed_in(check, precision)))


def float_info(dtype: np.dtype[Any]) -> Any:
    if np.issubdtype(dtype, np.floating):
        return np.finfo(dtype)
    import ml_dtypes  # It takes half a second, which every command would pay.

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call,unused-ignore]


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _wide_values(check: Reference) -> Tensor:
    return check.values.ravel().astype(np.promote_types(check.values.dtype, np.float64))


def _sizes(check: Reference) -> Tensor:
    """Return the magnitudes of the values, with 0 for those that saturate or are not finite."""
    sizes: Tensor = np.abs(_wide_values(check))
    return np.where(sizes < (check.tolerance.saturates_at or np.inf), sizes, 0.0)
