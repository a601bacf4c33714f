"""What makes hundreds of series readable: a mean for each suite, and one entry for each cause."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlassay.history.findings import Finding
from mlassay.history.series import History, Series, StoredRun
from mlassay.history.store import Key

_FEWEST_IN_A_SUITE = 8
_FEWEST_OF_A_CAUSE = 3


class SuiteMean(NamedTuple):
    key: Key
    """Its name is the folder that the benchmarks share."""
    benchmarks: int
    series: Series
    unchecked: bool


def suite_means(history: History) -> Iterator[SuiteMean]:
    """A suite is a folder, at most two deep, that holds enough of a config's benchmarks.

    Those that run unchecked have a mean of their own.
    """
    left = list(history.series)
    for depth in (2, 1):
        folders = defaultdict(list)
        for key in left:
            folder = "/".join(key.benchmark.split("/")[:-1][:depth])
            folders[key._replace(benchmark=folder), key in history.never_verified].append(key)
        left = []
        for (suite, unchecked), keys in folders.items():
            if suite.benchmark and len(keys) >= _FEWEST_IN_A_SUITE:
                mean = _geometric_mean([history.series[key] for key in keys])
                yield SuiteMean(suite, len(keys), mean, unchecked)
            else:
                left += keys


def _geometric_mean(members: Sequence[Series]) -> Series:
    """Return one value a night. The last is the mean of each benchmark's latest time.

    A benchmark that has no time on a night counts with the one before, or else with its first. So
    one that joins, leaves or fails does not move the mean.
    """
    runs: set[StoredRun] = set().union(*(series.runs for series in members))
    latest = {run.night: run for run in sorted(runs, key=lambda run: run.time)}
    place_of_night = {night: place for place, night in enumerate(latest)}
    places = {run: place_of_night[run.night] for run in runs}
    total = np.zeros(len(latest))
    for series in members:
        its_places = [places[run] for run in series.runs]
        known = np.searchsorted(its_places, np.arange(len(latest)), side="right") - 1
        total += np.log(series.values[np.maximum(known, 0)])
    return Series(list(latest.values()), np.exp(total / len(members)))


def common_causes(findings: Sequence[Finding]) -> Iterator[list[Finding]]:
    """Yield the like shifts of one config that may all have begun on one night, in their order."""
    alike = defaultdict(list)
    for finding in findings:
        kind = finding.key.source, finding.metric.name, finding.status, finding.is_drift
        alike[kind].append(finding)
    for left in alike.values():
        for night, _ in Counter(finding.first.night for finding in left).most_common():
            together = [finding for finding in left if _may_begin_on(finding, night)]
            if len(together) >= _FEWEST_OF_A_CAUSE:
                yield together
                left[:] = [finding for finding in left if not _may_begin_on(finding, night)]


def _may_begin_on(finding: Finding, night: str) -> bool:
    return finding.earliest.night <= night <= finding.latest_start.night
