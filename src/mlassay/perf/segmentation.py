"""Cutting a noisy series into stretches of one level. All values are logarithms of times."""

import math
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mlassay.perf.statistics import Floats

SHORTEST_LEVEL = 3
"""Anything that lasts fewer nights is a spike."""
CUT_P_VALUE = 5e-4
"""One-sided, for one cut. benchmarks/detector_power.py shows what it gives for a whole series."""

_SPIKE_WINDOW = 2 * SHORTEST_LEVEL - 1
_SPIKE_SCORE = 4.0
_LEAST_NOISE = 0.002  # Rounded times can repeat exactly, and would then have no noise at all.
_MAD_TO_SPREAD = 1.4826
_CANDIDATE_SCORE = 2.8
_BUMP_WIDTHS = (4, 16)
_BUMP_SCORE = 4.5
# A few lucky nights would stay the baseline for good, so a brief level needs more evidence.
_SETTLED_NIGHTS = 10
_UNSETTLED_PENALTY = 30


def spike_mask(values: Floats) -> NDArray[np.bool_]:
    """Mark the values that are far from the median of the five around them (a Hampel filter).

    A level that lasts three nights is kept, however far it is from its neighbours.
    """
    medians = np.median(sliding_window_view(values, _SPIKE_WINDOW), axis=1)
    around = np.pad(medians, _SPIKE_WINDOW // 2, mode="edge")
    return np.abs(values - around) > _SPIKE_SCORE * night_to_night_noise(values)


def night_to_night_noise(values: Floats) -> float:
    """Estimate the standard deviation from successive differences, ignoring the largest ones.

    Steps and drift hardly move it. It is too low for noise that lasts several nights.
    """
    jumps = np.abs(np.diff(values))
    ordinary = jumps[jumps <= _SPIKE_SCORE * _MAD_TO_SPREAD * np.median(jumps)]
    return max(math.sqrt(np.mean(ordinary**2) / 2), _LEAST_NOISE)


def find_cuts(values: Floats) -> list[int]:
    """Return the indices at which a new level starts, in a series without spikes.

    Binary segmentation proposes too many cuts. The weakest is then dropped, and the others moved to
    their best places, until each passes a t-test against its two levels. It assumes independent
    noise of one size.
    """
    cuts = _proposed_cuts(values, 0, len(values), night_to_night_noise(values))
    while cuts:
        for index in range(len(cuts)):
            start, _, end = [0, *cuts, len(values)][index : index + 3]
            cuts[index] = start + _best_cut(values[start:end])[0]
        p_values = cut_p_values(values, cuts)
        if p_values.max() <= CUT_P_VALUE:
            break
        del cuts[int(p_values.argmax())]
    return cuts


def level_means(values: Floats, cuts: list[int]) -> Floats:
    return np.array([values[start:end].mean() for start, end in pairwise([0, *cuts, len(values)])])


def residuals(values: Floats, cuts: list[int]) -> Floats:
    return values - np.repeat(level_means(values, cuts), np.diff([0, *cuts, len(values)]))


def residual_noise(values: Floats, cuts: list[int]) -> float:
    freedom = len(values) - len(cuts) - 1
    return max(math.sqrt(np.sum(residuals(values, cuts) ** 2) / freedom), _LEAST_NOISE)


def cut_p_values(values: Floats, cuts: list[int]) -> Floats:
    """Test each cut with Student's t. The values do not allow for the search that found it."""
    from scipy.special import stdtr

    lengths = np.diff([0, *cuts, len(values)])
    errors = residual_noise(values, cuts) * np.sqrt(1 / lengths[:-1] + 1 / lengths[1:])
    scores = np.abs(np.diff(level_means(values, cuts))) / errors
    p_values: Floats = stdtr(len(values) - len(cuts) - 1, -scores)
    brief = np.append(lengths[:-1] < _SETTLED_NIGHTS, False)  # The last level may yet go on.
    return p_values * np.where(brief[:-1] | brief[1:], _UNSETTLED_PENALTY, 1)


def _proposed_cuts(values: Floats, start: int, end: int, noise: float) -> list[int]:
    if end - start < 2 * SHORTEST_LEVEL:
        return []
    cut, contrast = _best_cut(values[start:end])
    if contrast < _CANDIDATE_SCORE * noise:
        # A level that came and went hardly moves the means of a long series' two parts.
        cut, contrast = _sharpest_edge(values[start:end])
        if contrast < _BUMP_SCORE * noise:
            return []
    cut += start
    return [
        *_proposed_cuts(values, start, cut, noise),
        cut,
        *_proposed_cuts(values, cut, end, noise),
    ]


def _best_cut(values: Floats) -> tuple[int, float]:
    """Return the least-squares cut and its contrast, which has the scale of the noise."""
    count = len(values)
    before = np.arange(SHORTEST_LEVEL, count - SHORTEST_LEVEL + 1)
    sums = np.cumsum(values - values.mean())[before - 1]
    contrasts = np.abs(sums) * np.sqrt(count / (before * (count - before)))
    return int(before[contrasts.argmax()]), float(contrasts.max())


def _sharpest_edge(values: Floats) -> tuple[int, float]:
    """Like `_best_cut`, but between two short windows that slide along the series."""
    sums = np.concatenate([[0], np.cumsum(values)])
    edges = [(0, 0.0)]
    for width in (width for width in _BUMP_WIDTHS if 2 * width <= len(values)):
        windows = sums[width:] - sums[:-width]
        contrasts = np.abs(windows[width:] - windows[:-width]) / math.sqrt(2 * width)
        edges.append((width + int(contrasts.argmax()), float(contrasts.max())))
    return max(edges, key=lambda edge: edge[1])
