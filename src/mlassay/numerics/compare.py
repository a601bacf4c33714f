"""Comparing one output with its reference."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlassay.numerics.element_types import Shape, Tensor, describe, is_integer, type_name
from mlassay.numerics.tolerance import Tolerance, default_tolerance

_WORST_SHOWN = 5


@dataclass(frozen=True)
class Reference:
    """What one output must be."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    values: Tensor
    """May be of a wider type than the output. Holds every `sample_step`-th element."""
    tolerance: Tolerance
    sample_step: int = 1
    signless: bool = False
    """Flag files write `i8` for an unsigned result too, so there only the bits count."""
    untyped: bool = False
    """A bare number in a flag file, which stands for a scalar of whatever type is returned."""


@dataclass(frozen=True)
class Comparison:
    """The verdict on one output. `problem` is empty when it matches."""

    problem: str = ""
    details: str = ""
    largest_error: float | None = None
    relative_l2: float | None = None
    share_off: float | None = None

    @property
    def matches(self) -> bool:
        return not self.problem


def compare(actual: Tensor, reference: Reference) -> Comparison:
    """Check shape and type, then NaN and infinity, then the values."""
    if reference.untyped and (is_integer(reference.dtype) or not is_integer(actual.dtype)):
        reference = replace(reference, dtype=actual.dtype)
    if reference.signless and _unsigned(actual.dtype) == _unsigned(reference.dtype):
        actual = actual.view(reference.dtype)
    if actual.shape != reference.shape or actual.dtype != reference.dtype:
        return Comparison(
            "wrong shape" if actual.shape != reference.shape else "wrong element type",
            f"got {describe(actual.shape, actual.dtype)}, "
            f"expected {describe(reference.shape, reference.dtype)}",
        )
    flat = actual.ravel()
    if is_integer(reference.dtype):
        return _compare_integers(flat[:: reference.sample_step], reference)
    # A sampled reference is finite throughout, so this check can cover what the sample leaves out.
    if reference.sample_step > 1 and (stray := np.flatnonzero(~np.isfinite(flat))).size:
        first = _position(stray[0], reference.shape)
        details = f"{stray.size:,} of {flat.size:,} elements are not finite, the first at {first}"
        return Comparison("NaN or infinity", details, share_off=stray.size / flat.size)
    with np.errstate(all="ignore"):
        return _compare_floats(flat[:: reference.sample_step], reference)


def accepts_zeros(reference: Reference) -> bool:
    """Tell whether the check is weak: zeros would meet it, though the reference is not zero."""
    default = replace(reference, tolerance=default_tolerance(reference.dtype))
    if is_integer(reference.dtype) or reference.tolerance == default.tolerance:
        return False
    zeros = np.zeros(reference.shape, reference.dtype)
    return compare(zeros, reference).matches and not compare(zeros, default).matches


def _unsigned(dtype: np.dtype[Any]) -> str:
    return type_name(dtype).removeprefix("u")


def _compare_integers(actual: Tensor, reference: Reference) -> Comparison:
    expected = reference.values.ravel()
    off = np.flatnonzero(actual != expected)
    if not off.size:
        return Comparison(share_off=0.0)
    lines = [
        f"{_count(off, actual)} differ; integers must match exactly",
        *_rows(off, actual, expected, reference),
    ]
    return Comparison("wrong integers", "\n".join(lines), share_off=off.size / actual.size)


def _compare_floats(actual: Tensor, reference: Reference) -> Comparison:
    wide = np.complex128 if reference.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), reference.values.ravel().astype(wide)
    finite = np.isfinite(actual) & np.isfinite(expected)
    alike = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if (stray := np.flatnonzero(~finite & ~alike)).size:
        lines = [
            f"{_count(stray, actual)} disagree on NaN or infinity; no tolerance would pass",
            *_rows(stray, actual, expected, reference),
        ]
        return Comparison("NaN or infinity", "\n".join(lines), share_off=stray.size / actual.size)

    tolerance = reference.tolerance
    error = np.where(finite, np.abs(actual - expected), 0.0)
    magnitude = np.where(finite, np.abs(expected), 0.0)
    atol_needed = error - tolerance.rtol * magnitude
    off = np.flatnonzero(atol_needed > tolerance.atol)
    relative_l2 = _norm_ratio(error, magnitude)
    figures = Comparison(
        largest_error=float(error.max(initial=0.0)),
        relative_l2=relative_l2,
        share_off=off.size / max(actual.size, 1),
    )
    if not off.size and (tolerance.relative_l2 is None or relative_l2 <= tolerance.relative_l2):
        return figures

    worst = np.argsort(-atol_needed, kind="stable")
    allowed = "" if tolerance.relative_l2 is None else f" (allowed {tolerance.relative_l2:.3g})"
    would_pass = f"atol {_round_up(atol_needed.max(initial=0.0))} with rtol {tolerance.rtol:g}"
    if tolerance.relative_l2 is not None:
        would_pass += f" and relative L2 {_round_up(relative_l2)}"
    lines = [
        f"{_count(off, actual)} are outside atol {tolerance.atol:g} + rtol {tolerance.rtol:g}",
        f"relative L2 error {relative_l2:.3g}{allowed}, largest error {figures.largest_error:.3g}",
        "worst elements:",
        *_rows(worst[error[worst] > 0], actual, expected, reference),
        f"smallest tolerance that would pass: {would_pass}",
    ]
    return replace(figures, problem="wrong numbers", details="\n".join(lines))


def _norm_ratio(error: Tensor, magnitude: Tensor) -> float:
    if not error.any():
        return 0.0
    # Scaling first keeps the squares of huge and of tiny values in range.
    scale = magnitude.max()
    ratio = float(np.linalg.norm(error / scale) / np.linalg.norm(magnitude / scale))
    return math.inf if math.isnan(ratio) else ratio


def _round_up(value: float) -> str:
    """Round to three digits, upwards, so that the printed tolerance really passes."""
    nearest = float(f"{value:.3g}")
    if nearest < value:
        nearest += 10.0 ** (math.floor(math.log10(value)) - 2)
    return f"{nearest:.3g}"


def _count(off: Tensor, actual: Tensor) -> str:
    return f"{off.size:,} of {actual.size:,} elements ({100 * off.size / actual.size:.3g}%)"


def _position(flat_index: int, shape: Shape) -> list[int]:
    return [int(index) for index in np.unravel_index(flat_index, shape)]


def _rows(indices: Tensor, actual: Tensor, expected: Tensor, reference: Reference) -> list[str]:
    style = "d" if is_integer(reference.dtype) else ".7g"
    return [
        f"  {_position(index * reference.sample_step, reference.shape)}: "
        f"got {actual[index].item():{style}}, expected {expected[index].item():{style}}"
        for index in indices[:_WORST_SHOWN]
    ]
