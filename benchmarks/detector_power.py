#!/usr/bin/env python3
"""Measure how often `mlassay history check` flags seeded series, beside a golden value plus 10%.

Each series has 60 nights, with 2% noise and 2% of nights spiking by 30%. The exit code is 1 if a
target is missed.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlassay.perf.change_points import SHORTEST_SERIES, Shift, fit_series, open_regressions
from mlassay.perf.history.findings import control_false_discoveries
from mlassay.perf.statistics import Floats
from mlassay.report.markdown import Table

NIGHTS, NOISE, SPIKE_RATE, SPIKE = 60, 0.02, 0.02, 1.3
GOLDEN_LIMIT = 1.1
"""The golden value is the true level, which is kinder to that rule than one typed from a run."""
CROWD = 500

_NIGHTS_LEFT = np.arange(NIGHTS, 0, -1)
FLAT = np.ones(NIGHTS)
STEP = np.where(_NIGHTS_LEFT <= 5, 1.05, 1)
DRIFT = 1 + 0.005 * np.maximum(21 - _NIGHTS_LEFT, 0)


@dataclass(frozen=True)
class Scenario:
    name: str
    levels: Floats
    target: str
    is_met: Callable[[float], bool]


SCENARIOS = (
    Scenario("flat", FLAT, "at most 1%", lambda share: share <= 0.01),
    Scenario("5% step, after 5 nights", STEP, "at least 90%", lambda share: share >= 0.9),
    Scenario("0.5% a night, after 20", DRIFT, "at least 90%", lambda share: share >= 0.9),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=2000, help="of each kind (default: 2000)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random, rows, all_met = np.random.default_rng(args.seed), [], True
    for scenario in SCENARIOS:
        series = _noisy(scenario.levels, args.series, random)
        ours = float(np.mean([bool(_regressions(times)) for times in series]))
        over = series > GOLDEN_LIMIT
        met = scenario.is_met(ours)
        all_met &= met
        shares = (f"{share:.1%}" for share in (ours, over[:, -1].mean(), over.any(axis=1).mean()))
        rows.append([scenario.name, *shares, f"{scenario.target}: {'met' if met else 'MISSED'}"])
    header = ["Series", "mlassay", "Golden + 10%, last night", "Golden + 10%, any night", "Target"]
    print(Table(header, rows, (1, 2, 3)).markdown(), end="\n\n")
    _print_harder_cases(args.series, random)
    return int(not all_met)


def _print_harder_cases(count: int, random: np.random.Generator) -> None:
    nightly = [
        any(_regressions(times[:night]) for night in range(SHORTEST_SERIES, NIGHTS + 1))
        for times in _noisy(FLAT, max(count // 10, 1), random)
    ]
    print(f"Flat series flagged on any night, when checked every night: {np.mean(nightly):.1%}")
    crowds = [
        [shift for times in _noisy(FLAT, CROWD, random) for shift in _regressions(times)]
        for _ in range(max(count // 100, 1))
    ]
    red = sum(any(control_false_discoveries(crowd, CROWD)) for crowd in crowds)
    print(f"Histories of {CROWD} flat series that are red: {red} of {len(crowds)}")
    steps = [_regressions(times) for times in _noisy(STEP, count, random)]
    alone = [any(control_false_discoveries(shifts, CROWD)) for shifts in steps]
    print(f"A 5% step in one of {CROWD} series, open after 5 nights: {np.mean(alone):.1%}")


def _noisy(levels: Floats, count: int, random: np.random.Generator) -> Floats:
    shape = (count, NIGHTS)
    spikes = np.where(random.random(shape) < SPIKE_RATE, SPIKE, 1)
    return levels * random.normal(1, NOISE, shape) * spikes


def _regressions(times: Floats) -> list[Shift]:
    return open_regressions(fit_series(times.tolist()))


if __name__ == "__main__":
    sys.exit(main())
