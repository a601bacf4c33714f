"""The shifts in every series of a history, and which of them someone must look at."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise

import numpy as np

from mlassay.bench.statistics import Floats, false_discovery_cutoff
from mlassay.history.change_points import (
    SHORTEST_SERIES,
    Fit,
    Shift,
    fit_exact,
    fit_series,
    open_regressions,
)
from mlassay.history.entries import Key
from mlassay.history.series import ERROR, Acceptance, History, Run, Series, tracked_metrics
from mlassay.metrics import SIZE, SIZE_WITH_WEIGHTS, TIME, Metric

NEGLIGIBLE_ERROR = 1e-6
"""About ten roundings in float32. Below it, errors double and halve for no reason."""

_FALSE_DISCOVERY_RATE = 0.1
_PLACES_TRIED = 40
"""About how much likelier a whole series is to reach a p-value by luck than one cut is."""
_MACHINE_SHARE = 0.8
_MACHINE_SERIES = 3
_SAME_NIGHT_DAYS = 2
_LEAST_MEASUREMENT = 1e-9


class Status(StrEnum):
    OPEN = "open"
    UNCONFIRMED = "unconfirmed"
    """Far beyond the noise, but it has not yet lasted the nights that make a level."""
    SUSPECTED = "suspected"
    """Among this many series, luck would give a few like it. Further nights will tell."""
    GROWN = "grown"
    """A numerical error that has grown, and is still within its case's tolerance or excused."""
    IMPROVEMENT = "improvement"
    RECOVERED = "recovered"
    ACCEPTED = "accepted"

    @property
    def is_unresolved(self) -> bool:
        return self in (self.OPEN, self.UNCONFIRMED, self.SUSPECTED, self.GROWN)


@dataclass
class Finding:
    key: Key
    metric: Metric
    shift: Shift
    status: Status
    runs: Sequence[Run]
    """Those that the shift's indices refer to."""
    likely_machine: bool = False
    is_echo: bool = False
    """It only repeats another metric's finding, so it is never listed."""

    @property
    def is_drift(self) -> bool:
        return self.shift.first != self.shift.last

    @property
    def first(self) -> Run:
        """The likeliest first run away from the old level."""
        return self.runs[self.shift.first]

    @property
    def first_new(self) -> Run:
        """The same as `first`, unless it is a drift."""
        return self.runs[self.shift.last]

    @property
    def surely_old(self) -> Run:
        """The cause came after this run, and no later than `surely_new`."""
        return self.runs[self.shift.earliest - 1]

    @property
    def earliest(self) -> Run:
        return self.runs[self.shift.earliest]

    @property
    def latest_start(self) -> Run:
        """The same as `surely_new`, unless it is a drift."""
        return self.runs[self.shift.onset[1]] if self.shift.onset else self.first

    @property
    def surely_new(self) -> Run:
        return self.runs[self.shift.latest]


@dataclass
class Analysis:
    """One series, fitted afresh from each acceptance on."""

    key: Key
    metric: Metric
    series: Series
    acceptances: list[Acceptance]
    fits: dict[int, Fit] = field(default_factory=dict)
    """By the index at which each starts."""
    findings: list[Finding] = field(default_factory=list)
    judged: bool = False
    """False while its baseline has too few nights."""


def analyse(history: History, threshold: float, only: Metric | None = None) -> list[Analysis]:
    """`threshold` is the smallest change in time that counts. Other metrics have their slack."""
    analyses: list[Analysis] = []
    for key, by_metric in history.figures.items():
        of_key = {}
        for metric in [only] if only else tracked_metrics():
            if series := by_metric.get(metric.name):
                accepted = history.acceptances.get(key, [])
                relevant = [one for one in accepted if one.metric in (None, metric.name)]
                analysis = Analysis(key, metric, series, sorted(relevant, key=lambda one: one.time))
                _find_shifts(analysis, threshold if metric is TIME else metric.slack)
                of_key[metric.name] = analysis
        _mark_echoes(of_key)
        analyses += of_key.values()
    for metric in filter(is_noisy, tracked_metrics()):
        of_metric = [analysis for analysis in analyses if analysis.metric is metric]
        _mark_machine_shifts(of_metric)
        _mark_suspected(of_metric)
    return analyses


def is_noisy(metric: Metric) -> bool:
    return metric.sampled or metric.compile_cost


def findings_of(analyses: Sequence[Analysis], status: Status) -> list[Finding]:
    """Return them in the order of the table of metrics, and in each metric the largest first."""
    found = [f for analysis in analyses for f in analysis.findings if f.status is status]
    places = {metric.name: place for place, metric in enumerate(tracked_metrics())}
    found.sort(key=lambda finding: (places[finding.metric.name], -abs(finding.shift.change)))
    return [finding for finding in found if not finding.is_echo]


def control_false_discoveries(shifts: Sequence[Shift], series: int) -> list[bool]:
    """Tell which shifts stand out among so many series. In a single series, all do."""
    p_values = [shift.p_value * _PLACES_TRIED for shift in shifts]
    cutoff = false_discovery_cutoff(p_values, max(series, 1), _FALSE_DISCOVERY_RATE)
    return [p_value <= cutoff for p_value in p_values]


def _find_shifts(analysis: Analysis, threshold: float) -> None:
    metric, runs = analysis.metric, analysis.series.runs
    values = np.asarray(analysis.series.values)
    restarts = {bisect_left(runs, a.time, key=lambda run: run.time) for a in analysis.acceptances}
    for start, end in pairwise([*sorted({0, *restarts}), len(runs)]):
        if is_noisy(metric):
            analysis.judged = end - start >= SHORTEST_SERIES
        else:
            analysis.judged = end > start and len(runs) > 1
        if not analysis.judged:
            continue
        stretch = values[start:end]
        # Most series never move, and then the search can be saved. A time's chart needs its level.
        if metric is not TIME and np.ptp(stretch) <= max(metric.floor, threshold * stretch.min()):
            continue
        fit = analysis.fits[start] = _fit(metric, stretch, threshold)
        is_current = end == len(runs) and end not in restarts
        analysis.findings += [
            Finding(analysis.key, metric, shift, status, runs[start:end])
            for shift, status in _statuses(metric, fit, threshold, is_current)
            if abs(shift.after - shift.before) > metric.floor
        ]


def _fit(metric: Metric, values: Floats, threshold: float) -> Fit:
    if metric is ERROR:
        return fit_exact(np.maximum(values, NEGLIGIBLE_ERROR), threshold)
    if is_noisy(metric):
        return fit_series(np.maximum(values, _LEAST_MEASUREMENT), threshold, metric.worse)
    return fit_exact(values, threshold)


def _statuses(
    metric: Metric, fit: Fit, threshold: float, is_current: bool
) -> Iterator[tuple[Shift, Status]]:
    remaining = {shift.first: shift for shift in open_regressions(fit, threshold, metric.worse)}
    for shift in fit.shifts:
        if not shift.is_towards(metric.worse):
            yield shift, Status.IMPROVEMENT
        elif shift.first not in remaining:
            yield shift, Status.RECOVERED
        elif not is_current:
            yield remaining[shift.first], Status.ACCEPTED
        elif metric is ERROR:
            yield remaining[shift.first], Status.GROWN
        else:
            yield remaining[shift.first], Status.OPEN
    if fit.unconfirmed and is_current:
        yield fit.unconfirmed, Status.UNCONFIRMED


def _mark_echoes(of_key: Mapping[str, Analysis]) -> None:
    """A binary that grows also makes the size with weights grow."""
    if SIZE.name in of_key and SIZE_WITH_WEIGHTS.name in of_key:
        told = {(finding.first, finding.status) for finding in of_key[SIZE.name].findings}
        for finding in of_key[SIZE_WITH_WEIGHTS.name].findings:
            finding.is_echo = (finding.first, finding.status) in told


def _mark_suspected(analyses: Sequence[Analysis]) -> None:
    regressions = findings_of(analyses, Status.OPEN)
    shifts = [finding.shift for finding in regressions]
    kept = control_false_discoveries(shifts, sum(analysis.judged for analysis in analyses))
    for finding, sure in zip(regressions, kept, strict=True):
        if not sure:
            finding.status = Status.SUSPECTED


def _mark_machine_shifts(analyses: Sequence[Analysis]) -> None:
    """Mark shifts that nearly all of a machine's series made on about the same night."""
    machines = defaultdict(list)
    for analysis in analyses:
        machines[analysis.key.machine].append(analysis)
    for group in machines.values():
        fitted = [analysis.series.runs for analysis in group if analysis.fits or analysis.judged]
        starts = sorted(runs[0].time.toordinal() for runs in fitted)
        ends = sorted(runs[-1].time.toordinal() for runs in fitted)
        for slower in (True, False):
            shifted = [f for a in group for f in a.findings if (f.shift.change > 0) == slower]
            # A series whose shift is accepted already still counts as having shifted.
            accepted = [one.time for a in group for one in a.acceptances if slower and one.metric]
            days = sorted(t.toordinal() for t in [*(f.first.time for f in shifted), *accepted])
            for finding in shifted:
                day = finding.first.time.toordinal()
                together = bisect_right(days, day + _SAME_NIGHT_DAYS)
                together -= bisect_left(days, day - _SAME_NIGHT_DAYS)
                running = bisect_right(starts, day) - bisect_left(ends, day)
                finding.likely_machine = together >= max(_MACHINE_SERIES, _MACHINE_SHARE * running)
