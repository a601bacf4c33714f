"""The one rule that turns the errors of right runs into a tolerance.

1. An engine samples `Errors`: from a rewritten ONNX graph, from PyTorch at two precisions, or from
   a program whose inputs were moved. `derive_check` does this for any list of runs.
2. `check_for` allows a multiple of those errors, and has `proof.py` prove the result.

One bound for a whole tensor lets its large values hide its small ones. So the elements are grouped
in several ways: by their index along each axis, and by their size. A group's bound is a multiple of
the largest error seen in it, and an element gets the tightest bound of the groups that it is in.
Groups are used, and not single elements, because a few runs say little about one element.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlassay.numerics import gains
from mlassay.numerics.compare import Reference, masks_in, norm, without_masks
from mlassay.numerics.element_types import Shape, Tensor, is_integer
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.precisions import (
    COARSE_PRECISIONS,
    QUANTIZED,
    computed_in,
    float_info,
    least_error_at,
)
from mlassay.references.proof import SCALE_FAULT, proven, wide_values, with_tolerance

MARGIN = 4
"""How many times the largest error of the runs a stack may have."""
INT8_L2_MARGIN = 2
"""Quantization noise averages out over a tensor, and varies less between stacks than rounding."""
_ENOUGH_ERRORS = 16
"""The largest of so many errors, times the margin, is exceeded about twice in a million."""
_COMPARABLE = 1 / 4
"""An error tells something of its group's largest if it is at least this share of it."""
_WORTHWHILE_TIGHTENING = 4
_TIGHTEST = 255
_WIDEST_GAIN = 0.9
"""A lost part is off by 1, so a wider bound on its gain would catch little."""
_RESOLUTIONS = {"int8": 1 / 127, "fp8": 2.0**-10, QUANTIZED: 2.0**-10}
"""Below this share of the largest value, a right stack may round all of a part one way."""


class UnstableError(ValueError):
    """Rounding changes an output in a way that no tolerance can cover."""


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
    narrow_type = computed_in(check, precision)
    own, narrow = float_info(check.dtype), float_info(narrow_type)
    step, limit = max(float(own.eps), float(narrow.eps)), min(float(own.max), float(narrow.max))
    exact = wide_values(check)
    # A mask beyond the narrow type's range comes back as its least value, or as infinity.
    saturated = np.isfinite(exact) & (np.abs(exact) >= limit)
    if (saturated & ~masks_in(exact) & (np.abs(exact) != float(own.max))).any():
        raise UnstableError(f"'{check.name}' has values beyond ±{limit:g}, its type's range")
    saturates = saturated.any() or (np.isinf(exact).any() and narrow_type != check.dtype)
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
        least=least_error_at(check, precision),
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
    exact, least, spare = without_masks(check.values), least_error_at(check, precision), {}
    for name, parts in gains.partitions(exact, check.shape, 1):
        fault = SCALE_FAULT if name == gains.WHOLE else 1.0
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


def with_small_values_bounded(check: Reference) -> Reference:
    """Bound the gain of a single operation's smallest values by the output's relative L2 bound.

    A small value is a sum that nearly cancels, so its own bound would pass a scale of some percent.
    This does not suit a deep model, whose small values may all be off in one direction.
    """
    exact, relative_l2 = without_masks(check.values), check.tolerance.relative_l2
    parts = dict(gains.partitions(exact, check.shape, 1))
    if relative_l2 is None or not parts:
        return check
    small = exact[parts[gains.SMALLEST] == 0]
    # An offset looks like a gain if most values have one sign, as after a ReLU.
    offset = relative_l2 * norm(np.abs(exact)) / math.sqrt(exact.size)
    bound = relative_l2 + offset * abs(small.sum()) / np.square(small).sum()
    if bound > _WIDEST_GAIN:
        return check
    return with_tolerance(check, gains=check.tolerance.gains | {gains.SMALLEST: two_digits(bound)})


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _sizes(check: Reference) -> Tensor:
    """Return the magnitudes of the values, with 0 for those that saturate or are not finite."""
    sizes: Tensor = np.abs(wide_values(check))
    return np.where(sizes < (check.tolerance.saturates_at or np.inf), sizes, 0.0)
