"""Intervals and tests for times.

Every function takes one figure per process. Samples from one process share its memory layout and
its neighbours, so counting them as independent would make every interval too narrow. Times are
compared as logarithms, which makes a change a ratio.

The tests check Yuen's test and the false discovery cutoff against `scipy.stats`. It is not used
here: its tests give no result for times that are all equal, and it is slow to import.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SIGNIFICANCE = 0.05
FEWEST_PROCESSES = 3
_TAIL = SIGNIFICANCE / 2
_TRIMMED_SHARE = 0.2


@dataclass(frozen=True)
class Effect:
    """A relative change in time (0.05 is 5% slower), its 95% interval and its two-sided p-value."""

    change: float
    low: float
    high: float
    p_value: float


def median_interval(times: Sequence[float]) -> tuple[float, float] | None:
    """Return a 95% interval for the median, or None for fewer than three times.

    From six times on it lies between two order statistics, and holds for any distribution. Fewer
    cannot reach 95% that way, and get Student's interval, which assumes log-normal times.
    """
    from scipy.special import bdtr

    ordered, count = np.sort(times), len(times)
    if count < FEWEST_PROCESSES:
        return None
    if rank := int(np.sum(bdtr(np.arange(count), count, 0.5) <= _TAIL)):
        return float(ordered[rank - 1]), float(ordered[-rank])
    logs = np.log(ordered)
    effect = _effect(float(logs.mean()), float(logs.var(ddof=1)) / count, count - 1)
    return 1 + effect.low, 1 + effect.high


def paired_effect(old: Sequence[float], new: Sequence[float]) -> Effect:
    """Compare times that were taken in pairs, so that what both of a pair suffered cancels out.

    The Tukey-McLaughlin test on the 20% trimmed mean of the log ratios: up to a fifth of the pairs
    may be disturbed in each direction. Needs at least three pairs.
    """
    return _effect(*_trimmed_mean(np.log(new) - np.log(old)))


def unpaired_effect(old: Sequence[float], new: Sequence[float]) -> Effect:
    """Compare times from two separate runs, with Yuen's test on 20% trimmed means of the logs.

    It knows only the noise within each run: a machine that changed between them looks like a real
    change. Needs at least three times a side.
    """
    before, old_variance, old_freedom = _trimmed_mean(np.log(old))
    after, new_variance, new_freedom = _trimmed_mean(np.log(new))
    variance = old_variance + new_variance
    shares = old_variance**2 / old_freedom + new_variance**2 / new_freedom
    freedom = variance**2 / shares if shares else 1  # Welch and Satterthwaite's approximation.
    return _effect(after - before, variance, freedom)


def geometric_mean_effect(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Effect:
    """Return the geometric mean of several benchmarks' new times over their old ones.

    Each benchmark's times are dealt in order into as many rounds as the shortest list has. Each
    round gives one geometric mean over all benchmarks, and those are compared as `paired_effect`
    does. So the interval holds also where the benchmarks of a round share their luck, as they do
    in one process. It covers the noise in these benchmarks' times, not the choice of benchmarks.
    Needs at least three times a side for each.
    """
    rounds = min(min(len(old), len(new)) for old, new in pairs)

    def by_round(times: Sequence[float]) -> Floats:
        return np.array([np.log(times[first::rounds]).mean() for first in range(rounds)])

    log_ratios = np.mean([by_round(new) - by_round(old) for old, new in pairs], axis=0)
    return _effect(*_trimmed_mean(log_ratios))


def holm(p_values: Sequence[float], level: float = SIGNIFICANCE) -> list[bool]:
    """Tell which tests are significant, with at most `level` chance that any is so by luck.

    Holm's step-down method, which holds however the tests depend on each other.
    """
    significant = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values)):
        if p_values[index] > level / (len(p_values) - rank):
            break
        significant[index] = True
    return significant


def false_discovery_cutoff(p_values: Sequence[float], tests: int, rate: float) -> float:
    """Return the largest p-value to report, if on average `rate` of the reports may be false.

    Benjamini and Hochberg's method. `p_values` may be only the smallest of `tests` in all.
    """
    ranked = enumerate(sorted(p_values), 1)
    return max((p for rank, p in ranked if p <= rate * rank / tests), default=0.0)


def _trimmed_mean(values: Floats) -> tuple[float, float, float]:
    """Return the trimmed mean, the variance of that estimate, and its degrees of freedom."""
    ordered = np.sort(values)
    cut = int(_TRIMMED_SHARE * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    winsorized = np.clip(ordered, kept[0], kept[-1])
    variance = np.sum((winsorized - winsorized.mean()) ** 2) / (len(kept) * (len(kept) - 1))
    return float(kept.mean()), float(variance), len(kept) - 1


def _effect(log_change: float, variance: float, freedom: float) -> Effect:
    from scipy.special import stdtr, stdtrit

    error = max(math.sqrt(variance), 1e-9)  # A coarse timer can give the same time every time.
    margin = float(stdtrit(freedom, 1 - _TAIL)) * error
    change, low, high = (math.expm1(log_change + offset) for offset in (0, -margin, margin))
    return Effect(change, low, high, 2 * float(stdtr(freedom, -abs(log_change) / error)))
