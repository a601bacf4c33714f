#!/usr/bin/env python3
"""Measure how often `mlassay history check` flags seeded series, beside a golden value plus 10%.

Each series has 60 nights, with 2% noise and 2% of nights spiking by 30%. It is checked every night,
and counts as flagged if it ever is. Four kinds of noise that are not plain follow. The exit code is
1 if a target is missed. The detector was tuned on seeds other than the default.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlassay.bench.statistics import Floats
from mlassay.history.change_points import SHORTEST_SERIES, Shift, fit_series, open_regressions
from mlassay.history.findings import control_false_discoveries
from mlassay.text.markdown import Table

NIGHTS, NOISE, SPIKE_RATE, SPIKE = 60, 0.02, 0.02, 1.3
GOLDEN_LIMIT = 1.1
"""The golden value is the true level, which is kinder to that rule than one typed from a run."""
SERIES, CROWD = 2000, 500
MOST_FALSE_ALARMS, LEAST_POWER = 0.01, 0.9
LEAST_ODD_POWER = 0.8

_NIGHTS_LEFT = np.arange(NIGHTS, 0, -1)
FLAT = np.ones(NIGHTS)
STEP = np.where(_NIGHTS_LEFT <= 5, 1.05, 1)
LARGE_STEP = np.where(_NIGHTS_LEFT <= 10, 1.15, 1)
EARLY_STEP = np.where(np.arange(NIGHTS) >= 20, 1.05, 1)
DRIFT = 1 + 0.005 * np.maximum(21 - _NIGHTS_LEFT, 0)

EVERY_NIGHT, LAST_NIGHT = range(SHORTEST_SERIES, NIGHTS + 1), range(NIGHTS, NIGHTS + 1)

Random = np.random.Generator


def plain(levels: Floats, random: Random) -> Floats:
    return levels * random.normal(1, NOISE, NIGHTS)


def two_modes(levels: Floats, random: Random) -> Floats:
    """From 10% to 90% of nights are slower, by 10% to 120%."""
    slow = random.random(NIGHTS) < random.uniform(0.1, 0.9)
    return plain(levels, random) * np.where(slow, np.exp(random.uniform(0.1, 0.8)), 1)


def rounded(levels: Floats, random: Random) -> Floats:
    """Times of 10 to 40 ms in whole ms. In half of the series a finer tool takes over."""
    times = plain(levels, random) * random.uniform(10, 40)
    finer_from = random.choice([NIGHTS, random.integers(10, NIGHTS - 2)])
    times[:finer_from] = times[:finer_from].round()
    return times


def autocorrelated(levels: Floats, random: Random) -> Floats:
    """Each night keeps from 30% to 80% of the noise of the night before."""
    kept, noise = random.uniform(0.3, 0.8), random.normal(0, NOISE, NIGHTS)
    for night in range(1, NIGHTS):
        noise[night] = kept * noise[night - 1] + math.sqrt(1 - kept**2) * noise[night]
    return levels * (1 + noise)


def changing(levels: Floats, random: Random) -> Floats:
    """The noise goes from 1% to 5%, or back, on some night."""
    before, after = random.permutation([0.01, 0.05])
    noise = np.where(np.arange(NIGHTS) < random.integers(5, NIGHTS - 4), before, after)
    return levels * random.normal(1, noise)


@dataclass(frozen=True)
class Scenario:
    name: str
    levels: Floats
    noise: Callable[[Floats, Random], Floats] = plain
    checks: range = LAST_NIGHT
    """The lengths at which it is checked."""

    def series(self, count: int, random: Random) -> list[Floats]:
        return [self.noise(self.levels * _spikes(random), random) for _ in range(count)]

    def target(self, share: float) -> tuple[str, bool]:
        if self.levels is FLAT:
            return f"at most {MOST_FALSE_ALARMS:.0%}", share <= MOST_FALSE_ALARMS
        return f"at least {LEAST_POWER:.0%}", share >= LEAST_POWER


PLAIN_FLAT = Scenario("flat, on any night", FLAT, checks=EVERY_NIGHT)
PLAIN_STEP = Scenario("5% step, within 5 nights", STEP, checks=range(NIGHTS - 4, NIGHTS + 1))
PLAIN = (PLAIN_FLAT, PLAIN_STEP, Scenario("0.5% a night, after 20", DRIFT))
ODD_NOISES = {
    "two modes": two_modes,
    "rounded": rounded,
    "autocorrelated": autocorrelated,
    "changing": changing,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=SERIES, help="of each kind")
    parser.add_argument("--seed", type=int, default=2)
    args = parser.parse_args()
    random = np.random.default_rng(args.seed)
    met = [_print_plain_noise(args.series, random), _print_odd_noises(args.series, random)]
    _print_harder_cases(args.series, random)
    return int(not all(met))


def _print_plain_noise(count: int, random: Random) -> bool:
    rows, all_met = [], True
    for scenario in PLAIN:
        series = scenario.series(count, random)
        ours = flagged_share(series, scenario.checks)
        golden = np.array(series)[:, scenario.checks.start - 1 :] > GOLDEN_LIMIT
        target, met = scenario.target(ours)
        all_met &= met
        shares = f"{ours:.2%}", f"{golden.any(axis=1).mean():.1%}"
        rows.append([scenario.name, *shares, f"{target}: {'met' if met else 'MISSED'}"])
    header = ["Series", "mlassay", "Golden + 10%", "Target"]
    print(Table(header, rows, (1, 2)).markdown(), end="\n\n")
    return all_met


def _print_odd_noises(count: int, random: Random) -> bool:
    """A detector that is never fooled because it has gone blind would miss the second target."""
    rows, all_met = [], True
    for name, noise in ODD_NOISES.items():
        flat = flagged_share(Scenario(name, FLAT, noise).series(count, random))
        found = flagged_share(Scenario(name, LARGE_STEP, noise).series(count // 5, random))
        met = flat <= MOST_FALSE_ALARMS and found >= LEAST_ODD_POWER
        all_met &= met
        ever = flagged_share(Scenario(name, FLAT, noise).series(count // 10, random), EVERY_NIGHT)
        rows.append(
            [name, f"{flat:.2%}", f"{found:.1%}", "met" if met else "MISSED", f"{ever:.1%}"]
        )
    header = ["Noise", "Flat, on night 60", "15% step, after 10 nights"]
    header += [f"At most {MOST_FALSE_ALARMS:.0%}, and at least 80%", "Flat, on any night"]
    print(Table(header, rows, (1, 2, 4)).markdown(), end="\n\n")
    return all_met


def _print_harder_cases(count: int, random: Random) -> None:
    young = Scenario("", EARLY_STEP).series(count // 5, random)
    for nights in (5, 10):
        share = flagged_share(young, range(21, 21 + nights))
        print(f"A 5% step in a series of only 20 nights, within {nights} nights: {share:.1%}")
    crowds = [
        [shift for times in PLAIN_FLAT.series(CROWD, random) for shift in _regressions(times)]
        for _ in range(max(count // 100, 1))
    ]
    red = sum(any(control_false_discoveries(crowd, CROWD)) for crowd in crowds)
    print(f"Histories of {CROWD} flat series that are red: {red} of {len(crowds)}")
    steps = [_regressions(times) for times in PLAIN_STEP.series(count, random)]
    alone = [any(control_false_discoveries(shifts, CROWD)) for shifts in steps]
    print(f"A 5% step in one of {CROWD} series, open after 5 nights: {np.mean(alone):.1%}")


def flagged_share(series: list[Floats], checks: range = LAST_NIGHT) -> float:
    flagged = [any(_regressions(times[:night]) for night in reversed(checks)) for times in series]
    return float(np.mean(flagged))


def _spikes(random: Random) -> Floats:
    return np.where(random.random(NIGHTS) < SPIKE_RATE, SPIKE, 1)


def _regressions(times: Floats) -> list[Shift]:
    return open_regressions(fit_series(times))


if __name__ == "__main__":
    sys.exit(main())
