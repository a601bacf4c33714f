"""Cutting a series into levels, and weighing how well the cuts explain it.

Values are logarithms, without spikes. `noise` holds each night's standard deviation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlassay.bench.statistics import Floats
from mlassay.history.noise import LEAST_NOISE, SHORTEST_LEVEL, Usable

# Costs are minus twice a log-probability, so one unit is one variance of the noise.
# benchmarks/detector_power.py shows what they give for whole series.
MOVE_COST = 15.0
RAMP_COST = 8.0
"""What a ramp costs beyond a step."""
PLAUSIBLE_LOSS = 7.35
"""How much worse than the best a place for a move may fit: a 95% interval."""
# A few lucky nights would stay the baseline for good, so a brief level needs more evidence.
_SETTLED_NIGHTS = 10
_UNSETTLED_COST = 4.0
# An old move has had time to prove itself. The latest gets a discount by its age in nights, so that
# it is found within days, but only where the noise is plain and new each night.
_AGES = (3, 4, 8, 16)
_DISCOUNTS = (3.0, 7.5, 7.5, 0.0)

_CORRELATIONS = np.array([0, 0.3, 0.45, 0.6, 0.75, 0.85])
"""How much of one night's noise may last into the next."""
_CORRELATION_CHANCES = np.array([0.85, 0.03, 0.03, 0.03, 0.03, 0.03])

_CANDIDATE_SCORE = 2.8
_BUMP_WIDTHS = (4, 16)
_BUMP_SCORE = 4.5
_RAMP_KNOTS = 64
_SHORTEST_RAMP = 6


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
class Explanation:
    """Levels joined by moves, fitted to a series."""

    moves: Sequence[Move]
    levels: Floats
    """One for each night."""
    p_values: Floats
    """One-sided, for each move. They do not allow for the search that found it."""
    cost: float
    """Of two explanations of one series, the cheaper is the likelier."""


def explain(usable: Usable, moves: Sequence[Move]) -> Explanation:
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
    return Explanation(moves, levels, p_values[1:], float(total) + _cost_of(moves))


def proposed_cuts(values: Floats, noise: Floats) -> list[int]:
    """Return the nights at which a new level may start, by binary segmentation: rather too many."""
    if len(values) < 2 * SHORTEST_LEVEL:
        return []
    cut, score = _best_cut(values, noise)
    if score < _CANDIDATE_SCORE:
        # A level that came and went hardly moves the means of a long series' two parts.
        cut, score = _sharpest_edge(values, noise)
        if score < _BUMP_SCORE:
            return []
    later = [cut + night for night in proposed_cuts(values[cut:], noise[cut:])]
    return [*proposed_cuts(values[:cut], noise[:cut]), cut, *later]


def settled_cuts(values: Floats, noise: Floats, cuts: Sequence[int]) -> list[int]:
    """Move each cut to its best place between its neighbours."""
    bounds = [0, *cuts, len(values)]
    for index in range(len(cuts)):
        start, _, end = bounds[index : index + 3]
        bounds[index + 1] = start + _best_cut(values[start:end], noise[start:end])[0]
    return bounds[1:-1]


def plausible_cuts(values: Floats, noise: Floats, cut: int) -> tuple[int, int]:
    """Return the first and last places that part two levels nearly as well as `cut` does."""
    old, new = (np.average(values[s], weights=noise[s] ** -2) for s in np.s_[:cut, cut:])
    losses = np.cumsum(((values - old) ** 2 - (values - new) ** 2) / noise**2)[:-1]
    places = 1 + np.flatnonzero(losses <= losses[cut - 1] + PLAUSIBLE_LOSS)
    return int(places[0]), int(places[-1])


def best_ramp(values: Floats, noise: Floats) -> Ramp | None:
    """Fit level, ramp, level by weighted least squares, if there are nights enough."""
    count, weights = len(values), noise**-2
    if count <= _SHORTEST_RAMP:
        return None
    centered = values - np.average(values, weights=weights)
    # A ramp is the difference of two hinges, so their products give every ramp's fit at once.
    knots = np.unique(np.linspace(0, count - 1, _RAMP_KNOTS).round().astype(int))
    hinges = np.maximum(np.arange(count) - knots[:, None], 0.0)
    hinges -= (hinges @ weights / weights.sum())[:, None]
    products, overlaps = (hinges * weights) @ hinges.T, hinges @ (weights * centered)
    feet, tops = np.nonzero(knots - knots[:, None] >= _SHORTEST_RAMP)
    norms = products[feet, feet] + products[tops, tops] - 2 * products[feet, tops]
    squares = weights @ centered**2 - (overlaps[feet] - overlaps[tops]) ** 2 / norms
    best = int(squares.argmin())
    onsets = 1 + knots[feet[squares <= squares[best] + PLAUSIBLE_LOSS]]
    first, last = 1 + int(knots[feet[best]]), int(knots[tops[best]])
    return Ramp(first, last, float(squares[best]), (int(onsets.min()), int(onsets.max())))


def _cost_of(moves: Sequence[Move]) -> float:
    """The last level may yet go on, so it is never too brief."""
    starts = [0, *(move.last for move in moves)]
    brief = [move.first - starts[index] < _SETTLED_NIGHTS for index, move in enumerate(moves)]
    ramps = [move for move in moves if move.first != move.last]
    return MOVE_COST * len(moves) + RAMP_COST * len(ramps) + _UNSETTLED_COST * sum(brief)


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
