"""Steps and slow drift in a series of nightly times, and which of them are still open."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from mlassay.perf import segmentation
from mlassay.perf.changes import DEFAULT_THRESHOLD
from mlassay.perf.statistics import Floats

SHORTEST_SERIES = 8

_RAMP_KNOTS = 64
_SHORTEST_RAMP = 6
# In units of the noise's variance: what a ramp must gain over a step, and what each step costs.
_RAMP_COST = 8.0
_STEP_COST = 14.0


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

    @property
    def change(self) -> float:
        return self.after / self.before - 1


@dataclass(frozen=True)
class Fit:
    shifts: list[Shift]
    levels: Floats
    """The time expected on each night."""
    noise: float
    """The standard deviation around the levels, as a share of them."""
    spikes: list[int]


def fit_series(times: Sequence[float], threshold: float = DEFAULT_THRESHOLD) -> Fit:
    """Find the shifts of at least `threshold`, in a series of at least `SHORTEST_SERIES` times.

    Spikes are set aside and the rest is cut into levels. Successive cuts in one direction become
    one drift if a ramp fits them better. A shift needs three nights at its new level, and the night
    of one that is about as small as the noise can be off by a few.
    """
    logs = np.log(times)
    spikes = segmentation.spike_mask(logs)
    nights = np.flatnonzero(~spikes)
    values = logs[nights]
    cuts = segmentation.find_cuts(values)
    levels = values - segmentation.residuals(values, cuts)
    noise = segmentation.residual_noise(values, cuts)
    shifts = []
    for start, end, steps in _stretches_in_one_direction(values, cuts):
        if drift := _as_drift(values[start:end], start, steps, noise):
            ends = np.log([drift.before, drift.after])
            levels[start:end] = np.interp(range(start, end), [drift.first - 1, drift.last], ends)
        shifts += [drift] if drift else _with_small_steps_joined(steps, threshold)
    return Fit(
        [
            replace(shift, first=int(nights[shift.first]), last=int(nights[shift.last]))
            for shift in shifts
            if abs(shift.change) >= threshold
        ],
        np.exp(np.interp(range(len(logs)), nights, levels)),
        noise,
        np.flatnonzero(spikes).tolist(),
    )


def open_regressions(fit: Fit, threshold: float = DEFAULT_THRESHOLD) -> list[Shift]:
    """Return the slowdowns that were never won back. `after` leaves out any part that was."""
    remaining = [
        replace(shift, after=min(shift.after, float(fit.levels[shift.last :].min())))
        for shift in fit.shifts
    ]
    return [shift for shift in remaining if shift.change >= threshold]


def _stretches_in_one_direction(
    values: Floats, cuts: list[int]
) -> Iterator[tuple[int, int, list[Shift]]]:
    """Yield successive steps up, or down, with the span of the levels either side of them."""
    if not cuts:
        return
    means = np.exp(segmentation.level_means(values, cuts)).tolist()
    p_values = segmentation.cut_p_values(values, cuts).tolist()
    steps = [Shift(cut, cut, means[i], means[i + 1], p_values[i]) for i, cut in enumerate(cuts)]
    bounds, done = [0, *cuts, len(values)], 0
    for _, group in groupby(steps, key=lambda step: step.change > 0):
        stretch = list(group)
        yield bounds[done], bounds[done + len(stretch) + 1], stretch
        done += len(stretch)


def _as_drift(values: Floats, offset: int, steps: list[Shift], noise: float) -> Shift | None:
    """Fit level, ramp, level by least squares, and return it if it beats the steps."""
    count = len(values)
    if count <= _SHORTEST_RAMP:
        return None
    # A ramp is the difference of two hinges, so their products give every ramp's fit at once.
    knots = np.unique(np.linspace(0, count - 1, _RAMP_KNOTS).round().astype(int))
    hinges = np.maximum(np.arange(count) - knots[:, None], 0.0)
    hinges -= hinges.mean(axis=1, keepdims=True)
    products, overlaps = hinges @ hinges.T, hinges @ values
    starts, ends = np.nonzero(knots - knots[:, None] >= _SHORTEST_RAMP)
    norms = products[starts, starts] + products[ends, ends] - 2 * products[starts, ends]
    slopes = (overlaps[starts] - overlaps[ends]) / norms
    best = int(np.argmax(slopes**2 * norms))
    ramp = values.mean() + slopes[best] * (hinges[starts[best]] - hinges[ends[best]])
    staircase = segmentation.residuals(values, [step.first - offset for step in steps])
    gain = (np.sum(staircase**2) - np.sum((values - ramp) ** 2)) / noise**2
    if gain < _RAMP_COST - _STEP_COST * (len(steps) - 1):
        return None
    first, last = offset + int(knots[starts[best]]) + 1, offset + int(knots[ends[best]])
    p_value = min(step.p_value for step in steps)
    return Shift(first, last, math.exp(ramp[0]), math.exp(ramp[-1]), p_value)


def _with_small_steps_joined(steps: list[Shift], threshold: float) -> list[Shift]:
    """Steps that are each too small to report can add up to a drift that is not."""
    shifts = []
    for small, group in groupby(steps, key=lambda step: abs(step.change) < threshold):
        run = list(group)
        p_value = min(step.p_value for step in run)
        joined = Shift(run[0].first, run[-1].last, run[0].before, run[-1].after, p_value)
        shifts += [joined] if small else run
    return shifts
