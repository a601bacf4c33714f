"""Comparing one output with its reference, a piece at a time so that it takes little memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlassay.numerics import gains
from mlassay.numerics.block_sums import BlockSums, signed_sums
from mlassay.numerics.element_types import Shape, Tensor, describe, is_integer, type_name
from mlassay.numerics.repeats import Repeats
from mlassay.numerics.tolerance import Tolerance, default_tolerance

_WORST_SHOWN = 5
_PIECE_ELEMENTS = 1 << 16
_PART_NAMES = {gains.WHOLE: "the whole output", gains.SMALLEST: "the smallest 10% of the values"}
_LEAST_MASK = 1e4
"""Models mask a logit with -10,000, -1e9, the type's least value or minus infinity."""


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
    tightening: Tensor | None = None
    """A k for each of `values`, flattened: that element's atol is divided by 2^(k/2).

    Integers have a tolerance only with this. Otherwise they must match exactly.
    """
    ties: Tensor | None = None
    """Rows of a flat position and an index that is right there, since its score ties."""
    source: str = ""
    """What computed the values, and what confirmed them."""
    recorded_by: str = ""
    """The back end whose stack computed the values, if nothing else confirmed them."""
    blocks: BlockSums | None = None
    """Covers the elements that a sample leaves out."""
    spare_gains: Mapping[str, float] = field(default_factory=dict)
    """While a check is made: bounds on gains that right runs keep. The proof takes some."""
    repeats: Repeats | None = None
    """How the output repeats, if it does. `values` and `tightening` then hold one copy."""

    def folded(self) -> "Reference":
        """Return the check of one copy of each value. What it catches, the whole check catches."""
        if self.repeats is None:
            return self
        return replace(self, shape=self.repeats.small_shape, repeats=None)

    def unfolded(self) -> "Reference":
        """Return the check with a value for every copy."""
        if self.repeats is None:
            return self
        values, tightening = self.repeats.unfold(self.values).reshape(self.shape), self.tightening
        if tightening is not None:
            tightening = self.repeats.unfold(tightening)
        return replace(self, values=values, tightening=tightening, repeats=None)

    def atol_shares(self, piece: slice = slice(None)) -> Tensor | float:
        """Return the part of `atol` that each of these elements gets."""
        if self.tightening is None:
            return 1.0
        shares: Tensor = np.exp2(self.tightening[piece] / -2.0)
        return shares

    def with_values(self, result: Tensor) -> "Reference":
        """Return the same check with a whole result as its reference."""
        tolerance = self.tolerance
        tightening = self.tightening if self.sample_step == 1 else None
        if self.repeats:
            tolerance = _without_gains(tolerance)
            tightening = None if tightening is None else self.repeats.unfold(tightening)
        return replace(
            self,
            shape=result.shape,
            dtype=result.dtype,
            values=result,
            tolerance=tolerance,
            sample_step=1,
            tightening=tightening,
            blocks=None,
            repeats=None,
        )

    @property
    def unchecked(self) -> list[str]:
        """Say which parts of the output a match does not vouch for."""
        notes = list(self.tolerance.unchecked)
        if self.sample_step > 1 and self.blocks is None:
            notes.append(f"only 1 element in {self.sample_step} is compared")
        return notes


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
    return compare_values(actual, reference)


def compare_values(actual: Tensor, reference: Reference) -> Comparison:
    """Compare a tensor of the reference's shape, whatever the width of its elements."""
    if reference.repeats:
        return _compare_repeating(actual, reference, reference.repeats)
    flat = in_reference_order(actual, reference).reshape(-1)
    compared, expected = flat[:: reference.sample_step], reference.values.reshape(-1)
    if is_integer(reference.dtype):
        return _compare_integers(compared, expected, reference)
    with np.errstate(all="ignore"):
        if reference.sample_step > 1 and (strays := _unsampled_strays(flat, reference)):
            return strays
        verdict = _compare_floats(compared, expected, reference)
        if verdict.matches and (off := _blocks_off(flat, reference) or _gains_off(flat, reference)):
            return replace(verdict, problem="wrong numbers", details=off, share_off=None)
        return verdict


def _compare_repeating(actual: Tensor, reference: Reference, repeats: Repeats) -> Comparison:
    """A right result mostly repeats bit for bit, which is far quicker to see than its errors."""
    is_exact = repeats.hold_for(actual)
    one_copy = repeats.fold(actual) if is_exact else repeats.mean(actual)
    of_one_copy = compare_values(one_copy, reference.folded())
    if is_exact and of_one_copy.matches:
        return of_one_copy
    tolerance = _without_gains(reference.tolerance)
    of_all = compare_values(actual, replace(reference.unfolded(), tolerance=tolerance))
    return of_one_copy if of_all.matches and not of_one_copy.matches else of_all


def _without_gains(tolerance: Tolerance) -> Tolerance:
    """Copies are no further evidence of a gain, so only their mean is held to those bounds."""
    return tolerance.model_copy(update={"gains": {}})


def masks_in(values: Tensor) -> Tensor:
    """Mark the elements that stand for "no value": those not finite, and a huge negative fill."""
    masks: Tensor = ~np.isfinite(values)
    if values.dtype.kind != "c" and (least := values.min(where=~masks, initial=0)) <= -_LEAST_MASK:
        # A mask that is added to a logit keeps some of that logit.
        masks |= values <= least * 0.99
    return masks


def without_masks(values: Tensor) -> Tensor:
    """Return the values flat and wide, with zeros for the masks."""
    wide = values.ravel().astype(np.promote_types(values.dtype, np.float64))
    wide[masks_in(wide)] = 0.0
    return wide


def accepts_zeros(reference: Reference) -> bool:
    """Tell whether the check is weak: zeros would meet it, though the reference is not zero.

    Masks are left as they are, since getting those right says nothing of the other elements.
    """
    reference = reference.folded()
    default = replace(reference, tolerance=default_tolerance(reference.dtype), tightening=None)
    if is_integer(reference.dtype) or reference.tolerance == default.tolerance:
        return False
    expected = reference.values.reshape(-1)
    zeros = np.zeros_like(expected)
    np.copyto(zeros, expected, where=masks_in(expected))
    with np.errstate(all="ignore"):
        own = _compare_floats(zeros, expected, reference)
        return own.matches and not _compare_floats(zeros, expected, default).matches


@dataclass
class _Offenders:
    """Counts the elements that break a rule, and remembers the few that are worth showing."""

    count: int = 0
    _kept: list[tuple[float, int]] = field(default_factory=list)

    def add(self, off: Tensor, piece: slice) -> None:
        """Count the marked elements of a piece. The first ones are shown."""
        places = np.flatnonzero(off)
        self.count += places.size
        self._keep([(0.0, piece.start + int(place)) for place in places[:_WORST_SHOWN]])

    def rank(self, badness: Tensor, among: Tensor, piece: slice) -> None:
        """Offer the marked elements of a piece for showing, worst first."""
        if len(self._kept) == _WORST_SHOWN:
            among = among & (badness > -self._kept[-1][0])
        places = np.flatnonzero(among)
        if places.size > _WORST_SHOWN:  # Sorting them all would take most of a comparison's time.
            least = np.partition(badness[places], -_WORST_SHOWN)[-_WORST_SHOWN]
            places = places[~(badness[places] < least)]
        places = places[np.argsort(-badness[places], kind="stable")[:_WORST_SHOWN]]
        self._keep([(-float(badness[place]), piece.start + int(place)) for place in places])

    @property
    def worst(self) -> list[int]:
        return [position for _, position in self._kept]

    def _keep(self, candidates: list[tuple[float, int]]) -> None:
        self._kept = sorted(self._kept + candidates)[:_WORST_SHOWN]


def _pieces(size: int, multiple_of: int = 1) -> Iterator[slice]:
    length = math.ceil(_PIECE_ELEMENTS / multiple_of) * multiple_of
    return (slice(start, start + length) for start in range(0, size, length))


def _unsigned(dtype: np.dtype[Any]) -> str:
    return type_name(dtype).removeprefix("u")


def in_reference_order(actual: Tensor, reference: Reference) -> Tensor:
    """Where the order along an axis is open, move each element to its like in the reference."""
    if (axis := reference.tolerance.unordered_axis) is None:
        return actual
    expected = reference.values.reshape(reference.shape)
    if reference.ties is None:
        ranks = np.argsort(np.argsort(expected, axis), axis)
        return np.take_along_axis(np.sort(actual, axis), ranks, axis)
    # An index that won a tie takes the place of one that is missing.
    ordered = np.empty_like(actual)
    lines = [np.moveaxis(tensor, axis, -1) for tensor in (actual, expected, ordered)]
    for index in np.ndindex(lines[0].shape[:-1]):
        given, wanted, line = (tensor[index] for tensor in lines)
        _, given_places, wanted_places = np.intersect1d(given, wanted, return_indices=True)
        line[wanted_places] = given[given_places]
        line[np.delete(np.arange(line.size), wanted_places)] = np.delete(given, given_places)
    return ordered


def _compare_integers(actual: Tensor, expected: Tensor, reference: Reference) -> Comparison:
    wrong = _Offenders()
    ties = set() if reference.ties is None else set(map(tuple, reference.ties.tolist()))
    for piece in _pieces(actual.size):
        got, wanted = actual[piece], expected[piece]
        off = got != wanted
        if reference.tightening is not None:
            distance = np.maximum(np.abs(got.astype(float) - wanted.astype(float)), 1)
            off &= distance > reference.tolerance.atol * reference.atol_shares(piece)
        if ties:
            for place in np.flatnonzero(off):
                off[place] = (piece.start + place, got[place].item()) not in ties
        wrong.add(off, piece)
    if not wrong.count:
        return Comparison(share_off=0.0)
    rule = "; integers must match exactly"
    if ties or reference.tightening is not None:
        rule = " by more than a tie or rounding explains"
    lines = [f"{_count(wrong, actual)} differ{rule}", *_rows(wrong, actual, expected, reference)]
    return Comparison("wrong integers", "\n".join(lines), share_off=wrong.count / actual.size)


def _compare_floats(actual: Tensor, expected: Tensor, reference: Reference) -> Comparison:
    tolerance = reference.tolerance
    strays, wrong = _Offenders(), _Offenders()
    largest_error = atol_needed = error_norm = expected_norm = 0.0
    for piece in _pieces(actual.size):
        got, wanted = _widened(actual[piece], reference), _widened(expected[piece], reference)
        finite = np.isfinite(got) & np.isfinite(wanted)
        alike = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        strays.add(~finite & ~alike, piece)
        error = np.where(finite, np.abs(got - wanted), 0.0)
        magnitude = np.where(finite, np.abs(wanted), 0.0)
        needed = (error - tolerance.rtol * magnitude) / reference.atol_shares(piece)
        wrong.count += int(np.count_nonzero(needed > tolerance.atol))
        wrong.rank(needed, error > 0, piece)
        largest_error = max(largest_error, float(error.max()))
        atol_needed = max(atol_needed, float(needed.max()))
        if tolerance.saturates_at is not None:  # Masks would dwarf all the rest.
            magnitude[magnitude == tolerance.saturates_at] = 0.0
        error_norm = math.hypot(error_norm, norm(error))
        expected_norm = math.hypot(expected_norm, norm(magnitude))
    if strays.count:
        lines = [
            f"{_count(strays, actual)} disagree on NaN or infinity; no tolerance would pass",
            *_rows(strays, actual, expected, reference),
        ]
        return Comparison("NaN or infinity", "\n".join(lines), share_off=strays.count / actual.size)

    relative_l2 = _ratio(error_norm, expected_norm)
    figures = Comparison(
        largest_error=largest_error,
        relative_l2=relative_l2,
        share_off=wrong.count / max(actual.size, 1),
    )
    if not wrong.count and (tolerance.relative_l2 is None or relative_l2 <= tolerance.relative_l2):
        return figures

    allowed, would_pass = "", f"atol {_round_up(atol_needed)} with rtol {tolerance.rtol:g}"
    if tolerance.relative_l2 is not None:
        allowed = f" (allowed {tolerance.relative_l2:.3g})"
        would_pass += f" and relative L2 {_round_up(relative_l2)}"
    bound = f"atol {tolerance.atol:g} + rtol {tolerance.rtol:g}"
    if reference.tightening is not None:
        bound += ", as tightened for each element"
    lines = [
        f"{_count(wrong, actual)} are outside {bound}",
        f"relative L2 error {relative_l2:.3g}{allowed}, largest error {largest_error:.3g}",
        "worst elements:",
        *_rows(wrong, actual, expected, reference),
        f"smallest tolerance that would pass: {would_pass}",
    ]
    return replace(figures, problem="wrong numbers", details="\n".join(lines))


def _unsampled_strays(flat: Tensor, reference: Reference) -> Comparison | None:
    """Every element of a sampled output must be finite, but for its masks, which must match."""
    blocks, tolerance, strays = reference.blocks, reference.tolerance, _Offenders()
    if blocks is None and not np.isfinite(reference.values).all():
        return None  # Nothing says where the others of them are.
    for piece in _pieces(flat.size):
        got = _widened(flat[piece], reference)
        off = ~np.isfinite(got)
        if blocks and blocks.masks is not None:
            masks = _widened(blocks.masks[piece], reference)
            alike = np.isclose(got, masks, tolerance.rtol, tolerance.atol, equal_nan=True)
            off = np.where(masks == 0, off, ~alike)
        strays.add(off, piece)
    if not strays.count:
        return None
    first = _position(strays.worst[0], reference.shape)
    details = f"{_count(strays, flat)} disagree on NaN, infinity or a mask, the first at {first}"
    return Comparison("NaN or infinity", details, share_off=strays.count / flat.size)


def _blocks_off(flat: Tensor, reference: Reference) -> str:
    """Say which blocks have the wrong sum; nothing if none has."""
    blocks, length = reference.blocks, reference.sample_step
    if blocks is None:
        return ""
    by_piece = []
    for piece in _pieces(flat.size, length):
        got = _widened(flat[piece], reference)
        if blocks.masks is not None:
            got[blocks.masks[piece] != 0] = 0.0
        by_piece.append(signed_sums(got, length, piece.start))
    sums = np.concatenate(by_piece)
    errors = np.abs(sums - blocks.sums)
    off = np.flatnonzero(~(errors <= blocks.bounds))
    if not off.size:
        return ""
    lines = [
        f"the sampled elements match, but {off.size:,} of {sums.size:,} blocks of {length} "
        "elements have the wrong sum",
        "worst blocks:",
    ]
    for block in off[np.argsort(blocks.bounds[off] / errors[off])[:_WORST_SHOWN]]:
        first, last = block * length, min((block + 1) * length, flat.size) - 1
        lines.append(
            f"  {_position(first, reference.shape)} to {_position(last, reference.shape)}: got "
            f"{sums[block]:.7g}, expected {blocks.sums[block]:.7g} ± {blocks.bounds[block]:.2g}"
        )
    return "\n".join(lines)


def _gains_off(flat: Tensor, reference: Reference) -> str:
    """Say which parts are scaled by more than noise explains; nothing if none is."""
    if not (bounds := reference.tolerance.gains):
        return ""
    actual = _widened(flat[:: reference.sample_step], reference).real
    expected, lines = without_masks(reference.values).real, []
    for name, parts in gains.partitions(expected, reference.shape, reference.sample_step):
        if name not in bounds:
            continue
        fit = gains.fit(actual, expected, parts)
        allowed = bounds[name] + gains.STANDARD_ERRORS * fit.standard_error
        for part in np.flatnonzero(np.abs(fit.gain_error) > allowed)[:_WORST_SHOWN]:
            where = _PART_NAMES.get(name, f"slice {part} along {name}")
            gain = 1 + fit.gain_error[part]
            lines.append(f"  {where}: {gain:.3f} times the reference, not 1 ± {allowed[part]:.2g}")
    if not lines:
        return ""
    return "\n".join(["each element is within its bound, but these are off together:", *lines])


def _widened(values: Tensor, reference: Reference) -> Tensor:
    if "c" in (reference.dtype.kind, reference.values.dtype.kind):
        return values.astype(np.complex128)
    wide = values.astype(np.float64)
    if (limit := reference.tolerance.saturates_at) is not None:
        np.clip(wide, -limit, limit, out=wide)
    return wide


def norm(magnitudes: Tensor) -> float:
    """Return the L2 norm. Scaling first keeps the squares of huge and of tiny values in range."""
    scale = float(magnitudes.max(initial=0.0))
    if scale in (0.0, math.inf):
        return scale
    return scale * math.sqrt(np.square(magnitudes / scale).sum())


def _ratio(error: float, whole: float) -> float:
    if not error:
        return 0.0
    if not whole or math.isinf(error):
        return math.inf
    return error / whole


def _round_up(value: float) -> str:
    """Round to three digits, upwards, so that the printed tolerance really passes."""
    nearest = float(f"{value:.3g}")
    if nearest < value:
        nearest += 10.0 ** (math.floor(math.log10(value)) - 2)
    return f"{nearest:.3g}"


def _count(offenders: _Offenders, actual: Tensor) -> str:
    share = 100 * offenders.count / actual.size
    return f"{offenders.count:,} of {actual.size:,} elements ({share:.3g}%)"


def _position(flat_index: int, shape: Shape) -> list[int]:
    return [int(index) for index in np.unravel_index(flat_index, shape)]


def _rows(shown: _Offenders, actual: Tensor, expected: Tensor, reference: Reference) -> list[str]:
    style = "d" if is_integer(reference.dtype) else ".7g"
    return [
        f"  {_position(index * reference.sample_step, reference.shape)}: "
        f"got {actual[index].item():{style}}, expected {expected[index].item():{style}}"
        for index in shown.worst
    ]


_UNCHECKED = "only the whole output's error is bounded, by the config's max_relative_l2"


def with_error_bound(check: Reference, relative_l2: float) -> Reference:
    """One element may be off by as much as the whole. Integers keep the check that they have."""
    if is_integer(check.dtype):
        return check
    check = check.unfolded()
    values = check.values.ravel()
    whole = norm(np.abs(values[~masks_in(values)]).astype(np.float64))
    update: dict[str, Any] = {
        "atol": relative_l2 * whole,
        "relative_l2": relative_l2,
        "by_element": None,
        "gains": {},
        "unchecked": (_UNCHECKED,),
        "basis": "The config's max_relative_l2.",
    }
    tolerance = check.tolerance.model_copy(update=update)
    return replace(check, tolerance=tolerance, tightening=None, blocks=None)
