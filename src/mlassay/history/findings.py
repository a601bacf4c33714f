"""The shifts in every series of a history, the status of each, and the kernels behind it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from mlassay.bench.programs import kernel_rises
from mlassay.bench.statistics import Floats, false_discovery_cutoff
from mlassay.history.change_points import (
    SHORTEST_SERIES,
    Fit,
    Shift,
    fit_exact,
    fit_series,
    open_regressions,
)
from mlassay.history.series import (
    ERROR,
    Acceptance,
    History,
    Series,
    StoredRun,
    is_noisy,
    tracked_metrics,
)
from mlassay.history.store import HistoryRow, Key, read_file, read_kernels
from mlassay.kernels import Kernel, KernelPair, match_kernels
from mlassay.metrics import SIZE, SIZE_WITH_WEIGHTS, TIME, Direction, Metric

NEGLIGIBLE_ERROR = 1e-6
"""About ten roundings in float32. Below it, errors double and halve for no reason."""

_FALSE_DISCOVERY_RATE = 0.1
_PLACES_TRIED = 40
"""About how much likelier a whole series is to reach a p-value by chance than one cut is."""
_MACHINE_SHARE = 0.8
_MACHINE_SERIES = 3
_SAME_NIGHT_DAYS = 2
_LEAST_MEASUREMENT = 1e-9

_RUNS_A_SIDE = 3
_LEAST_SHARE = 0.05
"""Of the largest change in a kernel's time. Smaller ones are left out as noise."""


class FindingStatus(StrEnum):
    OPEN = "open"
    UNCONFIRMED = "unconfirmed"
    """Far beyond the noise, but it has not yet lasted the nights that make a level."""
    SUSPECTED = "suspected"
    """Among this many series, chance would give a few like it. It needs more nights."""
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
    """One shift in one series, with its status."""

    key: Key
    metric: Metric
    shift: Shift
    status: FindingStatus
    runs: Sequence[StoredRun]
    """Those that the shift's indices refer to."""
    likely_machine: bool = False
    is_duplicate: bool = False
    """It only repeats another metric's finding, so it is never listed."""

    @property
    def is_drift(self) -> bool:
        return self.shift.first != self.shift.last

    @property
    def first(self) -> StoredRun:
        """The likeliest first run away from the old level."""
        return self.runs[self.shift.first]

    @property
    def first_new(self) -> StoredRun:
        """The same as `first`, unless it is a drift."""
        return self.runs[self.shift.last]

    @property
    def surely_old(self) -> StoredRun:
        """The cause came after this run, and no later than `surely_new`."""
        return self.runs[self.shift.earliest - 1]

    @property
    def earliest(self) -> StoredRun:
        return self.runs[self.shift.earliest]

    @property
    def latest_start(self) -> StoredRun:
        """The same as `surely_new`, unless it is a drift."""
        return self.runs[self.shift.onset[1]] if self.shift.onset else self.first

    @property
    def surely_new(self) -> StoredRun:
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
        _mark_duplicates(of_key)
        analyses += of_key.values()
    for metric in filter(is_noisy, tracked_metrics()):
        of_metric = [analysis for analysis in analyses if analysis.metric is metric]
        _mark_machine_shifts(of_metric)
        _mark_suspected(of_metric)
    return analyses


def findings_of(analyses: Sequence[Analysis], *statuses: FindingStatus) -> list[Finding]:
    """Return them by status, then in the order of the table of metrics, then the largest first."""
    found: list[Finding] = []
    for analysis in analyses:
        found += [f for f in analysis.findings if f.status in statuses and not f.is_duplicate]
    metrics = [metric.name for metric in tracked_metrics()]
    found.sort(
        key=lambda f: (statuses.index(f.status), metrics.index(f.metric.name), -abs(f.shift.change))
    )
    return found


def control_false_discoveries(shifts: Sequence[Shift], series: int) -> list[bool]:
    """Tell which shifts stand out among so many series. In a single series, all do."""
    p_values = [shift.p_value * _PLACES_TRIED for shift in shifts]
    cutoff = false_discovery_cutoff(p_values, max(series, 1), _FALSE_DISCOVERY_RATE)
    return [p_value <= cutoff for p_value in p_values]


def _find_shifts(analysis: Analysis, threshold: float) -> None:
    metric, runs, values = analysis.metric, analysis.series.runs, analysis.series.values
    restarts = {_place_of(runs, one) for one in analysis.acceptances if one.metric}
    for start, end in pairwise(sorted({0, *restarts, len(runs)})):
        if is_noisy(metric):
            analysis.judged = end - start >= SHORTEST_SERIES
        else:
            analysis.judged = len(runs) > 1
        stretch = values[start:end]
        # Most series never move, and then need no search. A time's chart needs its level.
        moves = np.ptp(stretch) > max(metric.floor, threshold * stretch.min())
        if analysis.judged and (moves or start or metric is TIME):
            analysis.fits[start] = _fit(metric, stretch, threshold)
    for start, fit in analysis.fits.items():
        for shift, status in _statuses(analysis, start, threshold):
            if abs(shift.after - shift.before) > metric.floor:
                stretch_runs = runs[start : start + len(fit.levels)]
                analysis.findings.append(Finding(analysis.key, metric, shift, status, stretch_runs))


def _place_of(runs: Sequence[StoredRun], acceptance: Acceptance) -> int:
    return bisect_left(runs, acceptance.time, key=lambda run: run.time)


def _fit(metric: Metric, values: Floats, threshold: float) -> Fit:
    if metric is ERROR:
        return fit_exact(np.maximum(values, NEGLIGIBLE_ERROR), threshold)
    if is_noisy(metric):
        return fit_series(np.maximum(values, _LEAST_MEASUREMENT), threshold, metric.worse)
    return fit_exact(values, threshold)


def _statuses(
    analysis: Analysis, start: int, threshold: float
) -> Iterator[tuple[Shift, FindingStatus]]:
    metric, runs, fit = analysis.metric, analysis.series.runs, analysis.fits[start]
    unmended = {shift.first: shift for shift in open_regressions(fit, threshold, metric.worse)}
    onwards = replace(fit, levels=_levels_onwards(analysis, start))
    remaining = {shift.first: shift for shift in open_regressions(onwards, threshold, metric.worse)}
    for shift in fit.shifts:
        if not shift.is_towards(metric.worse):
            yield shift, FindingStatus.IMPROVEMENT
        elif shift.first in unmended and _is_accepted(analysis, runs[start + shift.latest]):
            yield unmended[shift.first], FindingStatus.ACCEPTED
        elif shift.first not in remaining:
            yield shift, FindingStatus.RECOVERED
        elif metric is ERROR:
            yield remaining[shift.first], FindingStatus.GROWN
        else:
            yield remaining[shift.first], FindingStatus.OPEN
    is_current = start + len(fit.levels) == len(runs)
    if fit.unconfirmed and is_current and not _is_accepted(analysis, runs[-1]):
        yield fit.unconfirmed, FindingStatus.UNCONFIRMED


def _is_accepted(analysis: Analysis, shifted: StoredRun) -> bool:
    """Tell whether a later acceptance covers a shift that had surely happened by this run."""
    runs = analysis.series.runs
    for acceptance in analysis.acceptances:
        place = _place_of(runs, acceptance)
        if acceptance.time <= shifted.time:
            covers = False
        elif acceptance.metric is None:  # A retirement lapses if the benchmark reports again.
            covers = place == len(runs)
        elif acceptance.since:
            covers = acceptance.since <= shifted.time
        else:  # One that names no run's time was made for a planned shift.
            covers = place < len(runs) and runs[place].time == acceptance.time
        if covers:
            return True
    return False


def _levels_onwards(analysis: Analysis, start: int) -> Floats:
    """Return the levels from `start` to the series' end, less the worsenings that were accepted.

    So a regression can still be won back after a later shift has been accepted.
    """
    metric, levels = analysis.metric, analysis.fits[start].levels
    best = np.minimum if metric.worse is Direction.HIGHER else np.maximum
    for later_start, fit in analysis.fits.items():
        if later_start > start:
            if is_noisy(metric):
                continued = fit.levels * levels[-1] / fit.levels[0]
            else:
                continued = fit.levels + levels[-1] - fit.levels[0]
            levels = np.concatenate([levels, best(fit.levels, continued)])
    return levels


def _mark_duplicates(of_key: Mapping[str, Analysis]) -> None:
    """A binary that grows also makes the size with weights grow."""
    if SIZE.name in of_key and SIZE_WITH_WEIGHTS.name in of_key:
        reported = {(finding.first, finding.status) for finding in of_key[SIZE.name].findings}
        for finding in of_key[SIZE_WITH_WEIGHTS.name].findings:
            finding.is_duplicate = (finding.first, finding.status) in reported


def _mark_suspected(analyses: Sequence[Analysis]) -> None:
    regressions = findings_of(analyses, FindingStatus.OPEN)
    shifts = [finding.shift for finding in regressions]
    kept = control_false_discoveries(shifts, sum(analysis.judged for analysis in analyses))
    for finding, sure in zip(regressions, kept, strict=True):
        if not sure:
            finding.status = FindingStatus.SUSPECTED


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
            shifted: list[Finding] = []
            days = []
            for analysis in group:
                shifted += [f for f in analysis.findings if (f.shift.change > 0) == slower]
                if slower:  # A series whose shift is accepted already still counts as shifted.
                    days += [one.time.toordinal() for one in analysis.acceptances if one.metric]
            days = sorted(days + [finding.first.time.toordinal() for finding in shifted])
            for finding in shifted:
                day = finding.first.time.toordinal()
                together = bisect_right(days, day + _SAME_NIGHT_DAYS)
                together -= bisect_left(days, day - _SAME_NIGHT_DAYS)
                running = bisect_right(starts, day) - bisect_left(ends, day)
                finding.likely_machine = together >= max(_MACHINE_SERIES, _MACHINE_SHARE * running)


@dataclass(frozen=True)
class KernelShift:
    name: str
    pair: KernelPair | None = None
    """Its facts either side, if they were recorded."""
    before_ms: float | None = None
    after_ms: float | None = None

    @property
    def growth_ms(self) -> float:
        return (self.after_ms or 0) - (self.before_ms or 0)


class _RunKernels(NamedTuple):
    kernels: list[Kernel]
    times: dict[str, float]


def changed_kernels(history: History, finding: Finding) -> list[KernelShift]:
    """Return the kernels that differ across the shift. If they were timed, the slowed go first."""
    if finding.key not in history.with_kernels:
        return []
    name, shift = finding.key.benchmark, finding.shift
    old = _read_kernels(name, finding.runs[: shift.earliest][::-1][:_RUNS_A_SIDE])
    new = _read_kernels(name, finding.runs[shift.latest :][:_RUNS_A_SIDE])
    if not (old and new):
        return []
    pairs = []
    if old[0].kernels and new[0].kernels:
        pairs = match_kernels(old[0].kernels, new[0].kernels)
    if finding.metric.of_kernel:
        pairs = [rise.pair for rise in kernel_rises(finding.metric, pairs)]
    elif finding.metric is TIME and (timed := _changed_times(old, new, pairs)):
        return timed
    return [KernelShift(pair.kernel.name, pair) for pair in pairs if pair.changed]


def _changed_times(
    old: Sequence[_RunKernels], new: Sequence[_RunKernels], pairs: Sequence[KernelPair]
) -> list[KernelShift]:
    before, after = _median_times(old), _median_times(new)
    if not (before and after):
        return []
    # A name holds a number that shifts from compile to compile, so the pairs go first.
    changes = []
    for pair in pairs:
        before_ms = before.pop(pair.old.name, None) if pair.old else None
        after_ms = after.pop(pair.new.name, None) if pair.new else None
        changes.append(KernelShift(pair.kernel.name, pair, before_ms, after_ms))
    for name in after | before:
        changes.append(KernelShift(name, None, before.get(name), after.get(name)))
    least = _LEAST_SHARE * max(abs(change.growth_ms) for change in changes)
    changes = [change for change in changes if abs(change.growth_ms) > least]
    return sorted(changes, key=lambda change: -change.growth_ms)


def _median_times(programs: Sequence[_RunKernels]) -> dict[str, float]:
    """Use only the programs that name their kernels as the first does."""
    times = defaultdict(list)
    for program in programs:
        if program.kernels == programs[0].kernels:
            for name, ms in program.times.items():
                times[name].append(ms)
    return {name: median(of_kernel) for name, of_kernel in times.items()}


def _read_kernels(name: str, runs: Sequence[StoredRun]) -> list[_RunKernels]:
    """Kernels are read again here, since few of a history's rows are ever asked for them."""
    programs = []
    for run in runs:
        if run.header.kind != "benchmarks":
            continue
        row = _rows_by_name(run.path)[name]
        digest, times = row.get("kernels"), row.get("kernels_ms")
        if digest or times:
            kernels = read_kernels(run.path.parents[1], digest) if digest else []
            programs.append(_RunKernels(kernels, times or {}))
    return programs


@lru_cache(maxsize=16)
def _rows_by_name(path: Path) -> dict[str, HistoryRow]:
    """A stored file never changes, and many findings fall on the same nights."""
    return {row["name"]: row for row in read_file(path)[1]}
