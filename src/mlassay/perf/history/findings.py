"""The shifts in every series of a history, and which of them someone must look at."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import pairwise

from mlassay.perf.change_points import SHORTEST_SERIES, Fit, Shift, fit_series, open_regressions
from mlassay.perf.history.series import Acceptance, History, Key, Point
from mlassay.perf.statistics import false_discovery_cutoff

_FALSE_DISCOVERY_RATE = 0.1
_PLACES_TRIED = 40
"""About how much likelier a whole series is to reach a p-value by luck than one cut is."""
_MACHINE_SHARE = 0.8
_MACHINE_SERIES = 3
_SAME_NIGHT_DAYS = 2


class Status(StrEnum):
    OPEN = "open"
    SUSPECTED = "suspected"
    """Among this many series, luck would give a few like it. Further nights will tell."""
    RECOVERED = "recovered"
    ACCEPTED = "accepted"
    IMPROVEMENT = "improvement"


@dataclass
class Finding:
    key: Key
    shift: Shift
    status: Status
    last_old: Point
    first: Point
    first_new: Point
    """The same as `first`, unless it is a drift."""
    likely_machine: bool = False

    @property
    def is_drift(self) -> bool:
        return self.shift.first != self.shift.last


@dataclass
class Analysis:
    """One series, fitted afresh from each acceptance on."""

    key: Key
    points: list[Point]
    acceptances: list[Acceptance]
    fits: dict[int, Fit] = field(default_factory=dict)
    """By the index at which each starts."""
    findings: list[Finding] = field(default_factory=list)
    judged: bool = False
    """False while its baseline has too few nights."""


def analyse(history: History, threshold: float) -> list[Analysis]:
    analyses = [
        _analyse_series(key, points, sorted(history.acceptances.get(key, [])), threshold)
        for key, points in history.series.items()
    ]
    _mark_machine_shifts(analyses)
    regressions = findings_of(analyses, Status.OPEN)
    shifts = [finding.shift for finding in regressions]
    kept = control_false_discoveries(shifts, sum(analysis.judged for analysis in analyses))
    for finding, sure in zip(regressions, kept, strict=True):
        finding.status = Status.OPEN if sure else Status.SUSPECTED
    return analyses


def findings_of(analyses: Sequence[Analysis], status: Status) -> list[Finding]:
    """Return the largest first."""
    found = [f for analysis in analyses for f in analysis.findings if f.status is status]
    return sorted(found, key=lambda finding: -finding.shift.change)


def control_false_discoveries(shifts: Sequence[Shift], series: int) -> list[bool]:
    """Tell which shifts stand out among so many series. With up to five, all do."""
    p_values = [shift.p_value * _PLACES_TRIED for shift in shifts]
    cutoff = false_discovery_cutoff(p_values, max(series, 1), _FALSE_DISCOVERY_RATE)
    return [p_value <= cutoff for p_value in p_values]


def _analyse_series(
    key: Key, points: list[Point], acceptances: list[Acceptance], threshold: float
) -> Analysis:
    analysis = Analysis(key, points, acceptances)
    times = [point.time for point in points]
    restarts = {0, *(bisect_left(times, acceptance.time) for acceptance in acceptances)}
    for start, end in pairwise([*sorted(restarts), len(points)]):
        stretch = points[start:end]
        analysis.judged = len(stretch) >= SHORTEST_SERIES
        if not analysis.judged:
            continue
        fit = analysis.fits[start] = fit_series([point.ms for point in stretch], threshold)
        remaining = {shift.first: shift for shift in open_regressions(fit, threshold)}
        for shift in fit.shifts:
            status = Status.IMPROVEMENT if shift.change < 0 else Status.RECOVERED
            if shift.first in remaining:
                status = Status.OPEN if end == len(points) else Status.ACCEPTED
            nights = stretch[shift.first - 1], stretch[shift.first], stretch[shift.last]
            analysis.findings.append(
                Finding(key, remaining.get(shift.first, shift), status, *nights)
            )
    return analysis


def _mark_machine_shifts(analyses: Sequence[Analysis]) -> None:
    """Mark shifts that nearly all of a machine's series made on about the same night."""
    machines = defaultdict(list)
    for analysis in analyses:
        machines[analysis.key.machine].append(analysis)
    for group in machines.values():
        spans = [(a.points[0].time, a.points[-1].time) for a in group if a.fits]
        starts, ends = sorted(_day(s) for s, _ in spans), sorted(_day(e) for _, e in spans)
        for slower in (True, False):
            shifted = [f for a in group for f in a.findings if (f.shift.change > 0) == slower]
            # A series whose shift is accepted already still counts as having shifted.
            accepted = [_day(entry.time) for a in group for entry in a.acceptances if slower]
            days = sorted([*(_day(finding.first.time) for finding in shifted), *accepted])
            for finding in shifted:
                day = _day(finding.first.time)
                together = bisect_right(days, day + _SAME_NIGHT_DAYS)
                together -= bisect_left(days, day - _SAME_NIGHT_DAYS)
                running = bisect_right(starts, day) - bisect_left(ends, day)
                finding.likely_machine = together >= max(_MACHINE_SERIES, _MACHINE_SHARE * running)


def _day(time: datetime) -> int:
    return time.toordinal()
