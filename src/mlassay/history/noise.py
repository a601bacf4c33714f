"""The noise of a nightly series: how large it is, when that changed, and which nights are spikes.

Unless a function says otherwise, its values are logarithms, so that noise is a share of the level.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.typing import NDArray

from mlassay.bench.statistics import Floats

Mask = NDArray[np.bool_]

SHORTEST_LEVEL = 3
"""Anything that lasts fewer nights is a spike."""
LEAST_NOISE = 0.002
"""Rounded times can repeat exactly, and would then have no noise at all."""

_SPIKE_SCORE = 4.0
_MAD_TO_SPREAD = 1.4826
_SURROUNDING_NIGHTS = 15
_FINER_ROUNDING = 50

# Noise is plain if this share of the nights is usable, and it is no larger than this.
_PLAIN_SHARE = 0.85
_PLAIN_NOISE = 0.045

_SHORTEST_ERA = 5
_ERA_GAIN = 10.0
"""What a new era must gain in log-likelihood."""
_ERA_MARGIN = 3
_SHORT_ERA_PENALTY = 3.0
"""A few nights can look quiet by chance, so an era of n nights has its noise raised by this/n."""
_JUMP_SCALES = np.geomspace(LEAST_NOISE, 1, 24)
_OUTLIER_DENSITY = 0.02

_RESIDUAL_SCALES = np.geomspace(0.7, 200, 48)[:, None]
"""As multiples of the usual noise. Far smaller ones would reward rounded times for repeating."""
_SPIKE_DENSITY = 0.08
_NOISE_CHANGE_COST = 8.0
"""In log-likelihood."""

_COMMONEST_MODE = 0.65
_FEWEST_VISITS = 3
"""A second mode needs this many nights that are briefly above the rest."""
_CHANCE_STAY = 2e-4
"""A stay in the second mode is a new level if chance gives one so long less often than this."""


@dataclass(frozen=True)
class Usable:
    """The nights of a series that tell its level: all but spikes and nights in a second mode."""

    nights: NDArray[np.intp]
    """Their indices in the whole series."""
    values: Floats
    eras: list[int]
    """Where, among them, each later era starts. An era is a stretch with one size of noise."""
    in_main_mode: Mask
    """For each night of the whole series. Spikes are included."""

    @cached_property
    def noise(self) -> Floats:
        """For each night, the standard deviation from night to night in its era."""
        eras = _split(self.values, self.eras)
        penalty = _SHORT_ERA_PENALTY if self.eras else 0
        sizes = [night_to_night_noise(era) * (1 + penalty / len(era)) for era in eras]
        noise = np.repeat(sizes, [len(era) for era in eras])
        # The night on which an era starts is uncertain, so those near it get the larger noise.
        for start, size in zip(self.eras, map(max, pairwise(sizes)), strict=True):
            near = slice(max(start - _ERA_MARGIN, 0), start + _ERA_MARGIN)
            noise[near] = np.maximum(noise[near], size)
        return noise

    def noise_around(self, levels: Floats) -> Floats:
        """For each night, the standard deviation around these levels in its era."""
        eras = _split(self.values - levels, self.eras)
        sizes = [max(math.sqrt(era @ era / (len(era) - 1)), LEAST_NOISE) for era in eras]
        return np.repeat(sizes, [len(era) for era in eras])

    @property
    def is_plain(self) -> bool:
        """Tell whether the noise is small and of one size throughout, with only the odd spike."""
        few_spikes = len(self.nights) >= _PLAIN_SHARE * int(self.nights[-1])
        return few_spikes and not self.eras and float(self.noise[0]) <= _PLAIN_NOISE

    @property
    def latest_era_start(self) -> int:
        """As an index in the whole series."""
        return int(self.nights[self.eras[-1]]) if self.eras else 0


def usable_nights(values: Floats) -> Usable:
    """Set aside a second mode, then the spikes, which are judged by the noise of their own era."""
    in_main_mode = ~_second_mode(values)
    nights = np.flatnonzero(in_main_mode)
    starts = _era_starts(np.abs(np.diff(values[nights])))
    eras = _split(values[nights], starts)
    noise = np.repeat(list(map(night_to_night_noise, eras)), list(map(len, eras)))
    kept = np.flatnonzero(~_spikes(values[nights], noise))
    # Without its spikes an era may be too short to tell its noise, and then joins the one before.
    bounds = [*np.searchsorted(kept, starts).tolist(), len(kept)]
    starts = [start for start, end in pairwise(bounds) if min(start, end - start) >= SHORTEST_LEVEL]
    return Usable(nights[kept], values[nights[kept]], starts, in_main_mode)


def _split(values: Floats, starts: list[int]) -> list[Floats]:
    """As `np.split`, whose checks take longer than the work on a series does."""
    return [values[start:end] for start, end in pairwise([0, *starts, len(values)])]


def night_to_night_noise(values: Floats, ordinary_share: float = 0.5) -> float:
    """Estimate the standard deviation from successive differences, ignoring the largest ones.

    Steps, drift and spikes hardly move it, so long as they leave `ordinary_share` of the
    differences alone. It is too low for noise that lasts several nights.
    """
    jumps = np.sort(abs(values[1:] - values[:-1]))
    # Rounded times often repeat, which says nothing about how far they move when they do.
    moves = jumps[jumps > 0]
    if len(moves) < SHORTEST_LEVEL:
        return LEAST_NOISE
    # Drop the largest first, so that the median of the rest is that of ordinary nights.
    ordinary = moves[moves <= 10 * moves[int(len(moves) * ordinary_share)]]
    limit = _SPIKE_SCORE * _MAD_TO_SPREAD * ordinary[len(ordinary) // 2]
    usual = jumps[jumps <= limit]
    return max(math.sqrt(usual @ usual / len(usual) / 2), LEAST_NOISE)


def likelihood_as_noise(residuals: Floats, usual_noise: float) -> float:
    """Return the log-likelihood, less a constant, of noise whose size may change on any one night.

    Any night may be a spike. Unlike an era, the change need not stand out from night to night.
    """
    scales = usual_noise * _RESIDUAL_SCALES
    densities = np.exp(-np.minimum((residuals / scales) ** 2, 100) / 2) / scales
    sums = np.cumsum(np.log(densities + _SPIKE_DENSITY), axis=1)
    whole = sums[:, -1:]
    changing = sums.max(axis=0) + (whole - sums).max(axis=0)
    return float(max(whole.max(), changing.max() - _NOISE_CHANGE_COST))


def rounding_error(old: Floats, new: Floats) -> float:
    """Return how far apart two levels can be only because one tool rounded and the next did not.

    A steady 10 ms may have meant 10.4. The result is in the series' unit, not a logarithm.
    """
    finer, coarser = sorted(_rounding_step(np.exp(level)) for level in (old, new))
    return coarser / 2 if coarser > _FINER_ROUNDING * finer else 0.0


def _rounding_step(times: Floats) -> float:
    """Return the largest power of ten of which most of the times are multiples, or else 0."""
    # A steady 200 is no sign of rounding to hundreds, or to tens.
    largest = max(math.floor(math.log10(times.min())) - 1, 0) if np.ptp(times) else 0
    steps = 10.0 ** np.arange(largest, largest - 8, -1)
    multiples = times / steps[:, None]
    whole = (np.abs(multiples - multiples.round()) < 1e-6) & (multiples > 0.5)
    return float(steps[whole.mean(axis=1) > 0.7].max(initial=0))


def _era_starts(jumps: Floats) -> list[int]:
    """Return the nights at which the size of the jumps from night to night changes.

    Binary segmentation by likelihood. Any jump may be an outlier, so that steps and spikes count
    for little. It takes about five nights to notice noise that is five times as large.
    """
    if len(jumps) < 2 * _SHORTEST_ERA:
        return []
    # Rounded times often repeat. Such a jump is taken to be half of the smallest one.
    sizes = np.maximum(jumps, LEAST_NOISE / 2)
    if SHORTEST_LEVEL <= np.count_nonzero(jumps) <= len(jumps) - SHORTEST_LEVEL:
        sizes = np.maximum(sizes, jumps[jumps > 0].min() / 2)
    ratios = (sizes / _JUMP_SCALES[:, None]).astype(np.float32)  # For speed.
    likelihoods = np.log(ratios * np.exp(-np.minimum(ratios**2, 100) / 2) + _OUTLIER_DENSITY)
    sums = np.cumsum(likelihoods, axis=1)
    before, whole = sums[:, _SHORTEST_ERA - 1 : -_SHORTEST_ERA], sums[:, -1:]
    gains = before.max(axis=0) + (whole - before).max(axis=0) - whole.max()
    if gains.max() < _ERA_GAIN:
        return []
    start = _SHORTEST_ERA + int(gains.argmax())
    later = [start + night for night in _era_starts(jumps[start:])]
    return [*_era_starts(jumps[:start]), start, *later]


def _spikes(values: Floats, noise: Floats) -> Mask:
    """Mark values that are far from the nights around them, unless three in a row are."""
    limit = _SPIKE_SCORE * noise
    high = _heights(values, SHORTEST_LEVEL) > limit * 0.75
    low = _heights(-values, SHORTEST_LEVEL) > limit * 0.75
    spikes: Mask = high | low
    (brief,) = spikes.nonzero()
    distances = values[brief] - _medians_around(values, brief)
    spikes[brief] = np.where(distances > 0, high[brief], low[brief]) & (
        abs(distances) > limit[brief]
    )
    if np.sum(~spikes) < SHORTEST_LEVEL:  # With no level to depart from, nothing is a spike.
        spikes[:] = False
    return spikes


def _medians_around(values: Floats, nights: NDArray[np.intp]) -> Floats:
    """At its ends, the series is mirrored."""
    half, last = _SURROUNDING_NIGHTS // 2, len(values) - 1
    places = (nights[:, None] + np.arange(-half, half + 1)) % (2 * last)
    return np.sort(values[last - abs(places - last)])[:, half]


def _second_mode(values: Floats) -> Mask:
    """Mark the nights in the rarer of two modes, if the series has two."""
    noise = night_to_night_noise(values, ordinary_share=1 / 3)  # Half can be changes of mode.
    modes = [mode for side in (values, -values) if (mode := _upper_mode(side, noise)) is not None]

    def misfit(mode: Mask) -> int:
        """The dips between close spikes look like a mode too, but leave jumps behind."""
        gap = abs(np.median(np.diff(values)[mode[1:] & ~mode[:-1]]))
        jumps_left = np.sum(np.abs(np.diff(values[~mode])) > 0.75 * gap)
        return int(mode.sum() + 2 * jumps_left)

    return min(modes, key=misfit, default=np.zeros(len(values), dtype=bool))


def _upper_mode(values: Floats, noise: float) -> Mask | None:
    """Find nights that share one height above the rest, and are too common to be mere spikes.

    Brief visits give that height. The commoner such nights are, the longer a stay must last to
    count as a new level: nine nights, if a third of all nights are up there.
    """
    brief = _heights(values, SHORTEST_LEVEL)
    visits = brief[brief > _SPIKE_SCORE * noise]
    if len(visits) < _FEWEST_VISITS:
        return None
    gap = median(visits.tolist())
    share = float(np.mean(_near(_heights(values, _SURROUNDING_NIGHTS), gap)))
    if share**SHORTEST_LEVEL < _CHANCE_STAY or share > _COMMONEST_MODE:
        return None
    mode = _near(_heights(values, math.ceil(math.log(_CHANCE_STAY, share))), gap)
    starts = np.flatnonzero(mode[1:] & ~mode[:-1])
    if len(starts) < 2 or np.ptp(starts) < min(_SURROUNDING_NIGHTS, len(values) / 3):
        return None  # High nights that all lie close together are spikes, not a recurring mode.
    # A noisy era has high nights too. Only a mode leaves a quiet series once it is taken off.
    near_visits = np.convolve(mode, np.ones(4), "full")[2:-2] > 0
    jumps = np.abs(np.diff(values - gap * mode))[near_visits]
    if np.quantile(jumps, 0.7) > min(2.3 * noise, gap / 4.5):
        return None
    return mode


def _near(heights: Floats, gap: float) -> Mask:
    return np.abs(heights - gap) < gap / 2


def _heights(values: Floats, nights: int) -> Floats:
    """Return how far each value is above the highest floor that holds for so many nights in a row.

    This is the top-hat transform. A plateau of that length has no height.
    """
    steps = min(nights, len(values)) - 1
    floors, beyond = values, np.full(steps, -np.inf)
    for _ in range(steps):
        floors = np.minimum(floors[1:], floors[:-1])
    floors = np.concatenate([beyond, floors, beyond])
    for _ in range(steps):
        floors = np.maximum(floors[1:], floors[:-1])
    return values - floors
