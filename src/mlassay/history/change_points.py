"""Steps and slow drift in a nightly series, and which of them are still open.

`fit_exact` is for counts and sizes. `fit_series` is for measurements with noise, such as times:

1. Spikes are set aside, so a level must last three nights. If the nights fall into two modes, the
   rarer one is set aside too, until the series stays there for longer than chance would give.
2. The series is split into eras wherever its noise changes, and each night is weighted by the noise
   of its era. These two steps are in `noise`.
3. The values are cut into levels by binary segmentation. Cuts in one direction become one drift if
   a ramp fits them better. The cuts that are kept are those with the best marginal likelihood,
   allowing for noise that lasts several nights (AR(1)).
4. A shift that rounding can explain, such as 10 to 10.4 ms with a finer tool, is dropped.
5. A shift needs a p-value small enough to allow for a check on every night. It must also explain
   its nights, spikes included, far better than a change in noise would.

Each run counts as a night.
In the steps of `fit_series`, `values` are logarithms without spikes, and `noise` holds each night's
standard deviation.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mlassay.bench.comparison import DEFAULT_THRESHOLD
from mlassay.bench.statistics import Floats
from mlassay.history.noise import (
    LEAST_NOISE,
    SHORTEST_LEVEL,
    Usable,
    likelihood_as_noise,
    rounding_error,
    usable_nights,
)
from mlassay.metrics import Direction

SHORTEST_SERIES = 8

_GIVE_UP_COST = 60.0
"""Once dropping cuts has cost this much, dropping more will not win it back."""
_UNCONFIRMED_SCORE = 6.0
_RECENT_NIGHTS = 90
_UNUSUAL_CHANCE = 0.01

# Costs are minus twice a log-probability, so one unit is one variance of the noise.
# benchmarks/detector_power.py shows what they give for whole series.
_MOVE_COST = 15.0
_RAMP_COST = 8.0
"""What a ramp costs beyond a step."""
_PLAUSIBLE_LOSS = 7.35
"""How much worse than the best a place for a move may fit: a 95% interval."""
# A few nights that were low by chance would stay the baseline, so a brief level costs more.
_SETTLED_NIGHTS = 10
_UNSETTLED_COST = 4.0
# The latest move gets a discount by its age in nights, so that it is found within days. This
# applies only where the noise is plain and uncorrelated.
_AGES = (3, 4, 8, 16)
_DISCOUNTS = (3.0, 7.5, 7.5, 0.0)

# A series is checked every night, so chance gets many tries. Its first nights, which tell little
# about its noise, are allowed the smallest share of the false alarms.
_LARGEST_P_VALUE = 2e-4
_MATURE_NIGHTS = 60
_LEAST_GAIN_OVER_NOISE = 6.0
"""In log-likelihood: how much better than a change in noise a shift must explain its nights."""

_CORRELATIONS = np.array([0, 0.3, 0.45, 0.6, 0.75, 0.85])
"""How much of one night's noise may last into the next."""
_CORRELATION_CHANCES = np.array([0.85, 0.03, 0.03, 0.03, 0.03, 0.03])

_CANDIDATE_SCORE = 2.8
_BUMP_WIDTHS = (4, 16)
_BUMP_SCORE = 4.5
_RAMP_KNOTS = 64
_SHORTEST_RAMP = 6


@dataclass(frozen=True)
class Shift:
    """A move from one level to another. `first` and `last` differ for a drift."""

    first: int
    """The index of the first night that left the old level."""
    last: int
    """The index of the first night at the new level."""
    before: float
    after: float
    p_value: float
    onset: tuple[int, int] | None = None
    """The earliest and latest that `first` may really be, if there is any doubt."""

    @property
    def change(self) -> float:
        """The move as a share of the old level. A rise from zero is infinite."""
        if self.before == 0:
            return math.inf if self.after else 0.0
        return self.after / self.before - 1

    def is_towards(self, direction: Direction) -> bool:
        if direction is Direction.HIGHER:
            return self.after > self.before
        return self.after < self.before

    @property
    def earliest(self) -> int:
        """The night before this one was surely at the old level."""
        return self.onset[0] if self.onset else self.first

    @property
    def latest(self) -> int:
        """By this night the shift had surely happened, or for a drift ended."""
        return max(self.onset[1], self.last) if self.onset else self.last


@dataclass(frozen=True)
class Fit:
    shifts: list[Shift]
    levels: Floats
    """The value expected on each night."""
    noise: float
    """The standard deviation around the latest level, as a share of it."""
    spikes: list[int]
    """The nights that were set aside."""
    nightly_noise: Floats
    """As `noise`, for each night."""
    unconfirmed: Shift | None = None
    """A worsening in the last nights that is far beyond the noise, but too recent to count."""


class Move(NamedTuple):
    """A step, or a ramp if `first` and `last` differ."""

    first: int
    """The first night that left the old level."""
    last: int
    """The first night at the new level."""


class Ramp(NamedTuple):
    first: int
    last: int
    squares: float
    """The sum of the squared residuals, in variances."""
    onset: tuple[int, int]
    """The range of values for `first` that fit nearly as well."""


@dataclass(frozen=True)
class Segmentation:
    """Levels joined by moves, fitted to a series."""

    moves: Sequence[Move]
    levels: Floats
    """One for each night."""
    p_values: Floats
    """One-sided, for each move. They do not allow for the search that found it."""
    cost: float
    """Of two segmentations of one series, the cheaper is the likelier."""


def fit_series(
    times: Sequence[float] | Floats,
    threshold: float = DEFAULT_THRESHOLD,
    worse: Direction = Direction.HIGHER,
) -> Fit:
    """Find the shifts of at least `threshold`, in a series of at least `SHORTEST_SERIES` times."""
    logs = np.log(times)
    usable = usable_nights(logs)
    best = _best_segmentation(usable)
    every_night = np.arange(len(logs))
    levels = np.interp(every_night, usable.nights, best.levels)
    noise = np.interp(every_night, usable.nights, usable.noise_around(best.levels))
    moves = [
        _among_all_nights(shift, usable.nights.tolist())
        for shift in _with_small_steps_joined(list(_shifts(usable, best, threshold)), threshold)
        if abs(shift.change) >= threshold
    ]
    largest_p_value = _LARGEST_P_VALUE * min(len(logs) / _MATURE_NIGHTS, 1) ** 2
    shifts = [
        move
        for move in moves
        if move.p_value <= largest_p_value
        and _gain_over_noise(move, moves, logs, levels, usable) >= _LEAST_GAIN_OVER_NOISE
    ]
    excess = logs - levels if worse is Direction.HIGHER else levels - logs
    limit = max(_UNCONFIRMED_SCORE * noise[-1], math.log1p(threshold))
    unconfirmed = None
    if young := _unusual_last_nights(excess[usable.latest_era_start :], limit):
        first, after = len(logs) - young, math.exp(logs[-young:].mean())
        unconfirmed = Shift(first, first, math.exp(levels[-1]), after, p_value=1.0)
    elif moves and (latest := moves[-1]) not in shifts and latest.is_towards(worse):
        unconfirmed = latest if abs(math.log1p(latest.change)) > limit else None
    spikes = np.delete(every_night, usable.nights).tolist()
    return Fit(shifts, np.exp(levels), float(noise[-1]), spikes, noise, unconfirmed)


def fit_exact(values: Sequence[float] | Floats, threshold: float = 0.0) -> Fit:
    """Find every move of more than `threshold` in a series that has no noise, on its first night.

    Moves are measured from the last one that counted, so that small ones add up.
    """
    exact = np.asarray(values, dtype=float)
    levels, shifts = np.full(len(exact), exact[0]), []
    for night in (np.flatnonzero(np.diff(exact)) + 1).tolist():
        shift = Shift(night, night, float(levels[night]), float(exact[night]), p_value=0.0)
        smaller, larger = sorted((shift.before, shift.after))
        if larger > smaller * (1 + threshold):
            shifts.append(shift)
            levels[night:] = shift.after
    return Fit(shifts, levels, 0.0, [], np.zeros(len(exact)))


def open_regressions(
    fit: Fit, threshold: float = DEFAULT_THRESHOLD, worse: Direction = Direction.HIGHER
) -> list[Shift]:
    """Return the worsenings that were never won back. `after` leaves out any part that was."""
    best = np.min if worse is Direction.HIGHER else np.max
    remaining = [
        replace(shift, after=float(best(fit.levels[shift.last :], initial=shift.after)))
        for shift in fit.shifts
    ]
    return [s for s in remaining if s.is_towards(worse) and abs(s.change) >= threshold]


def _best_segmentation(usable: Usable) -> Segmentation:
    """Start from too many cuts, drop the weakest again and again, and keep the likeliest stage."""
    values, noise = usable.values, usable.noise
    cuts = _proposed_cuts(values, noise)
    if not cuts:
        level = np.full(len(values), _weighted_mean(values, noise))
        return Segmentation([], level, np.empty(0), 0.0)
    stages: list[Segmentation] = []
    while True:
        cuts = _settled_cuts(values, noise, cuts)
        steps = _fit_moves(usable, [Move(cut, cut) for cut in cuts])
        stages.append(steps)
        if (moves := _with_drifts(values, noise, steps)) != steps.moves:
            stages.append(_fit_moves(usable, moves))
        best = min(stages, key=lambda stage: stage.cost)
        if not cuts or min(steps.cost, stages[-1].cost) > best.cost + _GIVE_UP_COST:
            return best
        del cuts[int(steps.p_values.argmax())]


def _with_drifts(values: Floats, noise: Floats, steps: Segmentation) -> list[Move]:
    """Replace successive steps up, or down, by a ramp wherever that fits better for its cost."""
    moves: list[Move] = []
    rises = np.diff(steps.levels, prepend=0) > 0
    for _, group in groupby(steps.moves, key=lambda step: rises[step.first]):
        stretch = list(group)
        start = moves[-1].last if moves else 0
        end = next((step.first for step in steps.moves if step > stretch[-1]), len(values))
        ramp = _best_ramp(values[start:end], noise[start:end])
        stairs = np.sum(((values - steps.levels) / noise)[start:end] ** 2)
        saving = _MOVE_COST * (len(stretch) - 1) - _RAMP_COST
        if ramp and ramp.squares - saving < stairs:
            stretch = [Move(start + ramp.first, start + ramp.last)]
        moves += stretch
    return moves


def _shifts(usable: Usable, segmentation: Segmentation, threshold: float) -> Iterator[Shift]:
    """Yield the moves with their sizes and onsets, except any that rounding can explain."""
    values, moves = usable.values, segmentation.moves
    noise = usable.noise_around(segmentation.levels)
    levels = np.exp(segmentation.levels).tolist()
    starts = [0, *(move.last for move in moves)]
    ends = [*(move.first for move in moves[1:]), len(values)]
    for index, (first, last) in enumerate(moves):
        start, end = starts[index], ends[index]
        before, after = levels[first - 1], levels[last]
        rounding = rounding_error(values[start:first], values[last:end])
        if rounding and abs(after - before) - rounding < threshold * before:
            continue
        around = values[start:end], noise[start:end]
        if first == last:
            earliest, latest = _plausible_cuts(*around, first - start)
        elif ramp := _best_ramp(*around):
            earliest, latest = ramp.onset
        else:
            earliest = latest = first - start
        onset = (min(start + earliest, first), max(start + latest, first))
        yield Shift(first, last, before, after, float(segmentation.p_values[index]), onset)


def _with_small_steps_joined(steps: list[Shift], threshold: float) -> list[Shift]:
    """Steps that are each too small to report can add up to a drift that is not."""
    shifts = []
    groups = groupby(steps, key=lambda step: (abs(step.change) < threshold, step.change > 0))
    for (small, _), group in groups:
        run = list(group)
        if small:
            p_value = min(step.p_value for step in run)
            shifts.append(replace(run[0], last=run[-1].last, after=run[-1].after, p_value=p_value))
        else:
            shifts += run
    return shifts


def _among_all_nights(shift: Shift, nights: list[int]) -> Shift:
    """Count the spikes in again. Any just before the shift may have been its first nights."""
    earliest, latest = shift.onset or (shift.first, shift.first)
    onset = (nights[earliest - 1] + 1, nights[latest])
    return replace(shift, first=nights[shift.first], last=nights[shift.last], onset=onset)


def _gain_over_noise(
    move: Shift, moves: Sequence[Shift], logs: Floats, levels: Floats, usable: Usable
) -> float:
    """Return how much likelier the nights either side are with the move than at one level.

    An era that is brief is missed, and one's start can be misplaced. Noisy nights are then judged
    by quiet ones: those on one side are set aside as spikes, and the rest look like a new level.
    So here the spikes count, and both accounts may choose their noise afresh.
    """
    start = max((other.last for other in moves if other.first < move.first), default=0)
    end = min((other.first for other in moves if other.first > move.first), default=len(logs))
    nights = start + np.flatnonzero(usable.in_main_mode[start:end])
    values, noise = logs[nights], float(usable.noise_around(levels[usable.nights]).min())
    flat_levels = math.log(move.before), math.log(move.after), np.median(values)
    flat = max(likelihood_as_noise(values - level, noise) for level in flat_levels)
    return likelihood_as_noise(values - levels[nights], noise) - flat


def _unusual_last_nights(excess: Floats, limit: float) -> int:
    """Count the nights beyond the limit that end the series, unless it often spikes as far."""
    within = np.flatnonzero(excess <= limit)
    beyond = len(excess) - 1 - int(within[-1]) if len(within) else 0
    for count in range(beyond, 0, -1):
        as_far = excess[:-count][-_RECENT_NIGHTS:] > 0.75 * excess[-count:].min()
        if as_far.sum() < SHORTEST_LEVEL or as_far.mean() ** count <= _UNUSUAL_CHANCE:
            return count
    return 0


def _fit_moves(usable: Usable, moves: Sequence[Move]) -> Segmentation:
    """Fit the levels by generalized least squares, and weigh them by their marginal likelihood.

    Noise that lasts several nights wanders like a series of steps. So the fit is made for a range
    of correlations between nights (AR(1)), and each counts as much as the series bears it out.
    """
    from scipy.special import stdtr

    values, noise = usable.values, usable.noise
    nights = np.arange(len(values))
    rises = [np.clip((nights - first + 1) / (last - first + 1), 0, 1) for first, last in moves]
    # Sizes are in units of the noise, so that a move costs the same in any series.
    design = np.column_stack([np.ones(len(values)), *rises]) * np.median(noise)
    scaled = np.column_stack([design, values - values.mean()]) / noise[:, None]
    # The first axis is now the correlation. Taking off what each night inherits whitens the noise.
    kept = _CORRELATIONS[:, None, None]
    white = np.concatenate([np.sqrt(1 - kept**2) * scaled[:1], scaled[1:] - kept * scaled[:-1]], 1)
    columns, target = white[:, :, :-1], white[:, :, -1:]
    covariances = np.linalg.inv(columns.mT @ columns)
    sizes = covariances @ (columns.mT @ target)
    squares = np.sum((target - columns @ sizes) ** 2, axis=(1, 2))
    squares = np.maximum(squares, np.sum((LEAST_NOISE / noise) ** 2))

    costs = len(values) * np.log(squares) - np.linalg.slogdet(covariances).logabsdet
    costs -= np.log(1 - _CORRELATIONS**2) + 2 * np.log(_CORRELATION_CHANCES)
    if moves and usable.is_plain:
        costs[0] -= np.interp(len(values) - moves[-1].first, _AGES, _DISCOUNTS)
    total = -2 * np.logaddexp.reduce(-costs / 2)
    freedom = max(len(values) - len(moves) - 1, 1)
    errors = np.sqrt(covariances.diagonal(axis1=1, axis2=2) * squares[:, None] / freedom)
    p_values = np.exp((total - costs) / 2) @ stdtr(freedom, -np.abs(sizes[:, :, 0]) / errors)
    levels = values.mean() + design @ sizes[0, :, 0]
    return Segmentation(moves, levels, p_values[1:], float(total) + _cost_of(moves))


def _proposed_cuts(values: Floats, noise: Floats) -> list[int]:
    """Return the nights at which a new level may start, by binary segmentation: rather too many."""
    if len(values) < 2 * SHORTEST_LEVEL:
        return []
    cut, score = _best_cut(values, noise)
    if score < _CANDIDATE_SCORE:
        # A level that came and went hardly moves the means of a long series' two parts.
        cut, score = _sharpest_edge(values, noise)
        if score < _BUMP_SCORE:
            return []
    later = [cut + night for night in _proposed_cuts(values[cut:], noise[cut:])]
    return [*_proposed_cuts(values[:cut], noise[:cut]), cut, *later]


def _settled_cuts(values: Floats, noise: Floats, cuts: Sequence[int]) -> list[int]:
    """Move each cut to its best place between its neighbours."""
    bounds = [0, *cuts, len(values)]
    for index in range(len(cuts)):
        start, _, end = bounds[index : index + 3]
        bounds[index + 1] = start + _best_cut(values[start:end], noise[start:end])[0]
    return bounds[1:-1]


def _plausible_cuts(values: Floats, noise: Floats, cut: int) -> tuple[int, int]:
    """Return the first and last places that part two levels nearly as well as `cut` does."""
    old, new = (_weighted_mean(values[s], noise[s]) for s in np.s_[:cut, cut:])
    losses = np.cumsum(((values - old) ** 2 - (values - new) ** 2) / noise**2)[:-1]
    places = 1 + np.flatnonzero(losses <= losses[cut - 1] + _PLAUSIBLE_LOSS)
    return int(places[0]), int(places[-1])


def _best_ramp(values: Floats, noise: Floats) -> Ramp | None:
    """Fit level, ramp, level by weighted least squares, if there are nights enough."""
    count, weights = len(values), noise**-2
    if count <= _SHORTEST_RAMP:
        return None
    centered = values - _weighted_mean(values, noise)
    # A ramp is the difference of two hinges, so their products give every ramp's fit at once.
    knots = np.linspace(0, count - 1, min(_RAMP_KNOTS, count)).round().astype(int)
    # Sums over the nights from each knot on give those products, without building the hinges.
    nights = np.arange(count)
    terms = np.array(
        [
            weights,
            weights * nights,
            weights * nights**2,
            weights * centered,
            weights * centered * nights,
        ]
    )
    ones, firsts, seconds, sums, moments = terms[:, ::-1].cumsum(axis=1)[:, ::-1][:, knots]
    totals, overlaps = firsts - knots * ones, moments - knots * sums
    # This holds where the row's knot is not after the column's.
    products = seconds - knots * firsts - np.outer(knots, totals)
    products -= np.outer(totals, totals) / ones[0]
    feet, tops = np.nonzero(knots - knots[:, None] >= _SHORTEST_RAMP)
    norms = products[feet, feet] + products[tops, tops] - 2 * products[feet, tops]
    squares = weights @ centered**2 - (overlaps[feet] - overlaps[tops]) ** 2 / norms
    best = int(squares.argmin())
    onsets = 1 + knots[feet[squares <= squares[best] + _PLAUSIBLE_LOSS]]
    first, last = 1 + int(knots[feet[best]]), int(knots[tops[best]])
    return Ramp(first, last, float(squares[best]), (int(onsets.min()), int(onsets.max())))


def _weighted_mean(values: Floats, noise: Floats) -> float:
    weights = noise**-2
    return float(values @ weights / weights.sum())


def _cost_of(moves: Sequence[Move]) -> float:
    """The last level may yet go on, so it is never too brief."""
    starts = [0, *(move.last for move in moves)]
    brief = [move.first - starts[index] < _SETTLED_NIGHTS for index, move in enumerate(moves)]
    ramps = [move for move in moves if move.first != move.last]
    return _MOVE_COST * len(moves) + _RAMP_COST * len(ramps) + _UNSETTLED_COST * sum(brief)


def _best_cut(values: Floats, noise: Floats) -> tuple[int, float]:
    """Return the least-squares cut, and the difference that it makes in standard errors."""
    weights = noise**-2
    places = np.arange(SHORTEST_LEVEL, len(values) - SHORTEST_LEVEL + 1)
    total, before = weights.sum(), np.cumsum(weights)[places - 1]
    sums = np.cumsum(weights * (values - values @ weights / total))[places - 1]
    scores = np.abs(sums) * np.sqrt(total / (before * (total - before)))
    return int(places[scores.argmax()]), float(scores.max())


def _sharpest_edge(values: Floats, noise: Floats) -> tuple[int, float]:
    """Like `_best_cut`, but between two short windows that slide along the series."""
    edges, weights = [(0, 0.0)], noise**-2
    for width in (width for width in _BUMP_WIDTHS if 2 * width <= len(values)):
        totals = np.convolve(weights, np.ones(width), "valid")
        means = np.convolve(weights * values, np.ones(width), "valid") / totals
        errors = np.sqrt(1 / totals[width:] + 1 / totals[:-width])
        scores = np.abs(means[width:] - means[:-width]) / errors
        edges.append((width + int(scores.argmax()), float(scores.max())))
    return max(edges, key=lambda edge: edge[1])
