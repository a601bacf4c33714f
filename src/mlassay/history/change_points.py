"""Steps and slow drift in a nightly series, and which of them are still open.

`fit_series` is for measurements with noise, such as times. `fit_exact` is for counts and sizes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from mlassay.bench.comparison import DEFAULT_THRESHOLD
from mlassay.bench.statistics import Floats
from mlassay.history import segmentation
from mlassay.history.noise import SHORTEST_LEVEL, Usable, rounding_error, usable_nights
from mlassay.history.segmentation import Explanation, Move
from mlassay.metrics import Direction

SHORTEST_SERIES = 8

_HOPELESS_COST = 60.0
"""Once dropping cuts has cost this much, dropping more will not win it back."""
_UNCONFIRMED_SCORE = 6.0
_HABIT_NIGHTS = 90
_HABIT_CHANCE = 0.01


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
    """A worsening in the last nights that is far beyond the noise, but too young to be a level."""


def fit_series(
    times: Sequence[float] | Floats,
    threshold: float = DEFAULT_THRESHOLD,
    worse: Direction = Direction.HIGHER,
) -> Fit:
    """Find the shifts of at least `threshold`, in a series of at least `SHORTEST_SERIES` times.

    Spikes are set aside and the rest is cut into levels. Successive cuts in one direction become
    one drift if a ramp fits them better. A shift needs three nights at its new level.
    """
    logs = np.log(times)
    usable = usable_nights(logs)
    best = _best_explanation(usable)
    every_night = np.arange(len(logs))
    levels = np.interp(every_night, usable.nights, best.levels)
    noise = np.interp(every_night, usable.nights, usable.noise_around(best.levels))
    shifts = [
        _among_all_nights(shift, usable.nights.tolist())
        for shift in _with_small_steps_joined(list(_shifts(usable, best, threshold)), threshold)
        if abs(shift.change) >= threshold
    ]
    excess = logs - levels if worse is Direction.HIGHER else levels - logs
    limit = max(_UNCONFIRMED_SCORE * noise[-1], math.log1p(threshold))
    unconfirmed = None
    if young := _unusual_last_nights(excess[usable.latest_era_start :], limit):
        first, after = len(logs) - young, math.exp(logs[-young:].mean())
        unconfirmed = Shift(first, first, math.exp(levels[-1]), after, p_value=1.0)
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


def _best_explanation(usable: Usable) -> Explanation:
    """Start from too many cuts, drop the weakest again and again, and keep the likeliest stage."""
    values, noise = usable.values, usable.noise
    cuts = segmentation.proposed_cuts(values, noise)
    if not cuts:
        level = np.full(len(values), np.average(values, weights=noise**-2))
        return Explanation([], level, np.empty(0), 0.0)
    stages: list[Explanation] = []
    while True:
        cuts = segmentation.settled_cuts(values, noise, cuts)
        steps = segmentation.explain(usable, [Move(cut, cut) for cut in cuts])
        stages.append(steps)
        if (moves := _with_drifts(values, noise, steps)) != steps.moves:
            stages.append(segmentation.explain(usable, moves))
        best = min(stages, key=lambda stage: stage.cost)
        if not cuts or min(steps.cost, stages[-1].cost) > best.cost + _HOPELESS_COST:
            return best
        del cuts[int(steps.p_values.argmax())]


def _with_drifts(values: Floats, noise: Floats, steps: Explanation) -> list[Move]:
    """Replace successive steps up, or down, by a ramp wherever that fits better for its cost."""
    moves: list[Move] = []
    rises = np.diff(steps.levels, prepend=0) > 0
    for _, group in groupby(steps.moves, key=lambda step: rises[step.first]):
        stretch = list(group)
        start = moves[-1].last if moves else 0
        end = next((step.first for step in steps.moves if step > stretch[-1]), len(values))
        ramp = segmentation.best_ramp(values[start:end], noise[start:end])
        stairs = np.sum(((values - steps.levels) / noise)[start:end] ** 2)
        saving = segmentation.MOVE_COST * (len(stretch) - 1) - segmentation.RAMP_COST
        if ramp and ramp.squares - saving < stairs:
            stretch = [Move(start + ramp.first, start + ramp.last)]
        moves += stretch
    return moves


def _shifts(usable: Usable, explanation: Explanation, threshold: float) -> Iterator[Shift]:
    """Yield the moves with their sizes and onsets, but for any that rounding alone can explain."""
    values, moves = usable.values, explanation.moves
    noise, levels = usable.noise_around(explanation.levels), np.exp(explanation.levels).tolist()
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
            earliest, latest = segmentation.plausible_cuts(*around, first - start)
        elif ramp := segmentation.best_ramp(*around):
            earliest, latest = ramp.onset
        else:
            earliest = latest = first - start
        onset = (min(start + earliest, first), max(start + latest, first))
        yield Shift(first, last, before, after, float(explanation.p_values[index]), onset)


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


def _unusual_last_nights(excess: Floats, limit: float) -> int:
    """Count the nights beyond the limit that end the series, unless such nights are its habit."""
    within = np.flatnonzero(excess <= limit)
    beyond = len(excess) - 1 - int(within[-1]) if len(within) else 0
    for count in range(beyond, 0, -1):
        as_far = excess[:-count][-_HABIT_NIGHTS:] > 0.75 * excess[-count:].min()
        if as_far.sum() < SHORTEST_LEVEL or as_far.mean() ** count <= _HABIT_CHANCE:
            return count
    return 0
