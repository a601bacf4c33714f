"""The stored files, loaded into a series for each metric and into the outcomes of each night."""

import gc
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlassay.bench.statistics import Floats
from mlassay.errors import BadFileError
from mlassay.history.outcomes import Night, NightCollector, Timeline
from mlassay.history.store import (
    FIGURE_KEYS,
    Header,
    HistoryRow,
    Key,
    RunSource,
    read_file,
    stored_files,
)
from mlassay.metrics import METRICS, TIME, UNVERIFIED_TIME, Metric, Unit
from mlassay.records import Extent

_SAME_NIGHT = timedelta(hours=12)
_MISDATED_GAP = timedelta(days=31)
_DAY_SECONDS = 24 * 60 * 60

ERROR = Metric("error", "error", Unit.RATIO, slack=1.0, heading="Numerical error")
"""The relative L2 error. Its gate is the case's tolerance, so here it is tracked but never red."""


def tracked_metrics() -> list[Metric]:
    return [*METRICS, UNVERIFIED_TIME, ERROR]


def is_noisy(metric: Metric) -> bool:
    return metric.sampled or metric.compile_cost


@dataclass(frozen=True, eq=False)
class StoredRun:
    """When and how a value was measured. An imported file is one run for each of its dates."""

    time: datetime
    header: Header
    path: Path

    @cached_property
    def night(self) -> str:
        return f"{self.time:%Y-%m-%d}"


class Point(NamedTuple):
    """One value of a series of times."""

    time: datetime
    ms: float
    run: Header


@dataclass
class Series:
    """One metric of one benchmark, oldest first. A history can hold millions of values."""

    runs: list[StoredRun]
    values: Floats

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Point:
        return Point(self.runs[index].time, float(self.values[index]), self.runs[index].header)


class Acceptance(NamedTuple):
    time: datetime
    """Where the baseline restarts."""
    reason: str
    metric: str | None = TIME.name
    """None if the benchmark was retired, which restarts nothing."""
    since: datetime | None = None
    """Regressions that were over before this stay open. Without it, they are accepted too."""


@dataclass
class History:
    """A whole store in memory, as `load_history` returns it."""

    figures: dict[Key, dict[str, Series]] = field(default_factory=dict)
    """Every series, by benchmark and then by the metric's name."""
    acceptances: dict[Key, list[Acceptance]] = field(default_factory=lambda: defaultdict(list))
    timelines: dict[Key, Timeline] = field(default_factory=dict)
    nights: dict[RunSource, list[Night]] = field(default_factory=dict)
    last_untimed: dict[Key, datetime] = field(default_factory=dict)
    """The latest run in which a benchmark ended without a time."""
    misdated: list[StoredRun] = field(default_factory=list)
    """The runs that were left out, since their dates cannot be right."""
    with_kernels: set[Key] = field(default_factory=set)
    """Benchmarks of which some run has recorded kernels."""
    never_verified: set[Key] = field(default_factory=set)
    """Benchmarks whose series of times is of unchecked runs."""
    newest: datetime | None = None
    """The time of the latest run."""

    @cached_property
    def series(self) -> dict[Key, Series]:
        """The series of times."""
        return {key: its[TIME.name] for key, its in self.figures.items() if TIME.name in its}

    @cached_property
    def keys(self) -> list[Key]:
        return sorted({*self.figures, *self.timelines})


def misdated_from(times: Iterable[datetime]) -> datetime | None:
    """Return the first time that lies in the future, and long after the one before it.

    Taken as the latest night, a mistyped year would make everything else look overdue.
    """
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    for earlier, later in pairwise(sorted(times)):
        if later > tomorrow and later - earlier > _MISDATED_GAP:
            return later
    return None


def is_same_measurement(one: tuple[datetime, float], other: tuple[datetime, float]) -> bool:
    """Tell whether two files, such as two exports or a shard and its merged file, repeat a value.

    They need not agree on the hour, and one may have rounded it.
    """
    (earlier, _), (later, _) = sorted((one, other))
    if earlier.date() != later.date() and later - earlier >= _SAME_NIGHT:
        return False
    digits = min(len(f"{value:.12f}".rstrip("0").partition(".")[2]) for _, value in (one, other))
    return round(one[1], digits) == round(other[1], digits)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For building something large that lasts: each collection would walk all of it, to no gain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@gc_paused()
def load_history(folder: Path, *, missing_ok: bool = False) -> History:
    files = stored_files(folder)
    if not files and not missing_ok:
        raise BadFileError(f"{folder} holds no history: fill it with 'history add' or 'import'")
    history, figures, outcomes = History(), _FigureCollector(), NightCollector()
    now, benchmarks = datetime.now(UTC), _BenchmarkCollector(history)
    for path in files:
        header, rows = read_file(path)
        if header.kind == "acceptance":
            _add_acceptances(history, header, rows)
            continue
        figures.add(header, path, rows)
        if header.kind == "import" or (header.time > now and misdated_from(figures.times)):
            continue
        outcomes.add(header, [row for row in rows if row.get("outcome")])
        if header.kind == "benchmarks":
            benchmarks.add(header, path, rows)
    outcomes.finish()
    history.timelines, history.nights = outcomes.timelines, dict(outcomes.nights)
    limit = misdated_from(figures.times) or datetime.max.replace(tzinfo=UTC)
    history.misdated = [run for run in figures.runs if run.time >= limit]
    history.newest = max((time for time in figures.times if time < limit), default=None)
    history.figures = figures.series(before=limit)
    benchmarks.set_unchecked_apart()
    return history


def _add_acceptances(history: History, header: Header, rows: list[HistoryRow]) -> None:
    for row in rows:
        metric = None if row.get("retired") else (row.get("accepted_metric") or TIME.name)
        time, since = row.get("time") or header.time, row.get("accepted_since")
        acceptance = Acceptance(time, header.reason or "", metric, since)
        history.acceptances[header.key_of(row)].append(acceptance)


class _BenchmarkCollector:
    """Notes which benchmarks have kernels, which ended untimed, and which times are unchecked."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._verified: dict[RunSource, set[str]] = defaultdict(set)
        self._unchecked: dict[Key, set[Path]] = defaultdict(set)

    def add(self, header: Header, path: Path, rows: list[HistoryRow]) -> None:
        verified = self._verified[RunSource(header.config, header.machine)]
        for row in rows:
            if row.get("kernels") or row.get("kernels_ms"):
                self._history.with_kernels.add(header.key_of(row))
            if row.get("ms") is None:
                self._history.last_untimed[header.key_of(row)] = header.time
            elif row.get("extent") is Extent.RAN_UNCHECKED:
                self._unchecked[header.key_of(row)].add(path)
            else:
                verified.add(row["name"])

    def set_unchecked_apart(self) -> None:
        """A benchmark that is never verified, as with splats, keeps one series."""
        history, figures = self._history, self._history.figures
        for key, files in self._unchecked.items():
            if key.benchmark not in self._verified[key.source]:
                history.never_verified.add(key)
                continue
            if (times := figures.get(key, {}).get(TIME.name)) is None:
                continue
            kept: list[tuple[StoredRun, float]] = []
            apart: list[tuple[StoredRun, float]] = []
            if wrong := figures[key].get(UNVERIFIED_TIME.name):
                apart += zip(wrong.runs, wrong.values, strict=True)
            for run, ms in zip(times.runs, times.values, strict=True):
                (apart if run.path in files else kept).append((run, ms))
            del figures[key][TIME.name]
            for metric, points in ((TIME, kept), (UNVERIFIED_TIME, apart)):
                if points:
                    runs, values = zip(
                        *sorted(points, key=lambda point: point[0].time), strict=True
                    )
                    figures[key][metric.name] = Series(list(runs), np.array(values))


Thing = TypeVar("Thing", bound=Hashable)


class Numbering(dict[Thing, int], Generic[Thing]):
    """Numbers things in the order in which they are first asked for."""

    def __missing__(self, thing: Thing) -> int:
        self[thing] = len(self)
        return self[thing]


class _Column(NamedTuple):
    """One metric's values in one file, with the number of each one's benchmark and run."""

    names: NDArray[np.int32]
    runs: NDArray[np.int32]
    values: Floats


class _FigureCollector:
    """Turns files, which hold a night of many series, into series of many nights.

    It works on whole columns, since a step of Python for each value would take most of a check.
    """

    def __init__(self) -> None:
        self.runs: list[StoredRun] = []
        self._names: Numbering[str] = Numbering()
        self._columns: dict[tuple[RunSource, str], list[_Column]] = defaultdict(list)

    @property
    def times(self) -> list[datetime]:
        return [run.time for run in self.runs]

    def add(self, header: Header, path: Path, rows: list[HistoryRow]) -> None:
        times: Numbering[datetime] = Numbering()
        runs = np.array([times[row.get("time") or header.time] for row in rows], np.int32)
        runs += len(self.runs)
        self.runs += [StoredRun(time, header, path) for time in times or [header.time]]
        names = np.array([self._names[row["name"]] for row in rows], np.int32)
        # A program is the same whoever compiled it, but what that cost depends on the host.
        costs = [metric.name for metric in METRICS if metric.compile_cost]
        for metric, values in _columns_of(rows):
            machine = header.host if header.host and metric in costs else header.machine
            if (known := np.isfinite(values)).any():
                column = _Column(names[known], runs[known], values[known])
                self._columns[RunSource(header.config, machine), metric].append(column)

    def series(self, before: datetime) -> dict[Key, dict[str, Series]]:
        all_runs, all_names = np.array(self.runs, dtype=object), list(self._names)
        seconds = np.array([run.time.timestamp() for run in self.runs])
        noisy = [metric.name for metric in METRICS if is_noisy(metric)]
        figures: dict[Key, dict[str, Series]] = defaultdict(dict)
        while self._columns:
            (source, metric), columns = self._columns.popitem()
            names, runs, values = map(np.concatenate, zip(*columns, strict=True))
            order = np.lexsort((seconds[runs], names))  # Imports can come in any order.
            order = order[seconds[runs[order]] < before.timestamp()]
            for places in np.split(order, np.flatnonzero(np.diff(names[order])) + 1):
                if len(places):
                    series = Series(all_runs[runs[places]].tolist(), values[places])
                    if metric in noisy and _has_close_runs(seconds[runs[places]]):
                        series = _without_repeats(series)
                    figures[Key(all_names[names[places[0]]], *source)][metric] = series
        return dict(sorted(figures.items()))


def _columns_of(rows: list[HistoryRow]) -> Iterator[tuple[str, Floats]]:
    """Yield each metric's name and its value in each row, which is NaN where it has none."""
    for key in FIGURE_KEYS:
        yield key, np.array([row.get(key, math.nan) for row in rows], float)
    others = [row.get("metrics", {}) for row in rows]
    names = list(set().union(*others))
    if len(names) > 1 and all(len(figures) == len(names) for figures in others):  # As is usual.
        values = np.fromiter(chain.from_iterable(map(itemgetter(*names), others)), float)
        yield from zip(names, values.reshape(len(rows), -1).T, strict=True)
        return
    for name in names:
        yield name, np.array([figures.get(name, math.nan) for figures in others], float)


def _has_close_runs(seconds: Floats) -> bool:
    same_date = np.diff(seconds // _DAY_SECONDS) == 0
    return bool(np.any(same_date | (np.diff(seconds) < _SAME_NIGHT.total_seconds())))


def _without_repeats(series: Series) -> Series:
    """Counted twice, a spike of two nights would be a level. An exact metric takes no harm."""
    runs, values = series.runs, series.values.tolist()
    kept: list[int] = []
    last_day: list[int] = []
    for index, run in enumerate(runs):
        last_day = [other for other in last_day if run.time - runs[other].time < timedelta(days=1)]
        others = [(runs[i].time, values[i]) for i in last_day if runs[i].path != run.path]
        if not any(is_same_measurement((run.time, values[index]), other) for other in others):
            kept.append(index)
            last_day.append(index)
    return Series([runs[index] for index in kept], series.values[kept])
