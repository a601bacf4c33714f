"""The stored files, loaded into a series for each metric and into the outcomes of each night."""

import gc
import math
import operator
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mlassay.errors import BadFileError
from mlassay.history.outcomes import Night, NightCollector, Timeline
from mlassay.history.store import Header, HistoryRow, Key, RunSource, read_file, stored_files
from mlassay.metrics import METRICS, TIME, Figures, Metric, Unit

ERROR = Metric("error", "error", Unit.RATIO, slack=1.0, heading="Numerical error")
"""The relative L2 error. Its gate is the case's tolerance, so here it is tracked but never red."""


def tracked_metrics() -> list[Metric]:
    return [*METRICS, ERROR]


@dataclass(frozen=True, eq=False)
class StoredRun:
    """When and how a value was measured. An imported file is one run for each of its dates."""

    time: datetime
    header: Header
    path: Path

    @property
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

    runs: list[StoredRun] = field(default_factory=list)
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Point:
        return Point(self.runs[index].time, self.values[index], self.runs[index].header)


class Acceptance(NamedTuple):
    time: datetime
    """Where the baseline restarts."""
    reason: str
    metric: str | None = TIME.name
    """None if the benchmark was retired, which restarts every metric."""


@dataclass
class History:
    """A whole store in memory, as `load_history` returns it."""

    figures: dict[Key, dict[str, Series]] = field(default_factory=dict)
    """Every series, by benchmark and then by the metric's name."""
    acceptances: dict[Key, list[Acceptance]] = field(default_factory=lambda: defaultdict(list))
    timelines: dict[Key, Timeline] = field(default_factory=dict)
    nights: dict[RunSource, list[Night]] = field(default_factory=dict)
    untimed_since: dict[Key, datetime] = field(default_factory=dict)
    """Benchmarks whose latest runs ended without a time."""
    with_kernels: set[Key] = field(default_factory=set)
    """Benchmarks of which some run has recorded kernels."""
    newest: datetime | None = None
    """The time of the latest run."""

    @cached_property
    def series(self) -> dict[Key, Series]:
        """The series of times."""
        return {key: its[TIME.name] for key, its in self.figures.items() if TIME.name in its}

    @cached_property
    def keys(self) -> list[Key]:
        return sorted({*self.figures, *self.timelines})


@contextmanager
def _gc_paused() -> Iterator[None]:
    """For building something large that lasts: each collection would walk all of it, to no gain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_paused()
def load_history(folder: Path, *, missing_ok: bool = False) -> History:
    files = stored_files(folder)
    if not files and not missing_ok:
        raise BadFileError(f"{folder} holds no history: fill it with 'history add' or 'import'")
    history, outcomes = History(), NightCollector()
    for path in files:
        header, rows = read_file(path)
        if header.kind == "acceptance":
            _add_acceptances(history, header, rows)
        elif header.kind == "import":
            _add_figures(history, header, path, rows)
        else:
            ended = list(rows)
            _add_figures(history, header, path, ended)
            outcomes.add(header, [row for row in ended if row.outcome])
    outcomes.finish()
    history.timelines, history.nights = outcomes.timelines, dict(outcomes.nights)
    unordered, history.figures = history.figures, {}
    for key, by_metric in sorted(unordered.items()):
        if by_metric:
            history.figures[key] = {name: _in_order(series) for name, series in by_metric.items()}
    return history


def _add_acceptances(history: History, header: Header, rows: Iterable[HistoryRow]) -> None:
    for row in rows:
        metric = None if row.retired else (row.accepted_metric or TIME.name)
        acceptance = Acceptance(row.time or header.time, header.reason or "", metric)
        history.acceptances[header.key_of(row)].append(acceptance)


def _add_figures(history: History, header: Header, path: Path, rows: Iterable[HistoryRow]) -> None:
    history.newest = max(header.time, history.newest or header.time)
    runs: dict[datetime, StoredRun] = {}
    costs = [metric.name for metric in METRICS if metric.compile_cost and header.host]
    for row in rows:
        key, time, figures = header.key_of(row), row.time or header.time, row.figures
        if time not in runs:
            runs[time] = StoredRun(time, header, path)
        run = runs[time]
        if row.error is not None:
            figures[ERROR.name] = row.error
        # A program is the same whoever compiled it, but what that cost depends on the host.
        if cost := {name: figures.pop(name) for name in costs if name in figures}:
            _append(history, key._replace(machine=header.host or ""), run, cost)
        _append(history, key, run, figures)
        if row.kernels or row.kernels_ms:
            history.with_kernels.add(key)
        if row.ms is not None:
            history.untimed_since.pop(key, None)
        elif header.kind == "benchmarks" and TIME.name in history.figures[key]:
            history.untimed_since.setdefault(key, time)


def _append(history: History, key: Key, run: StoredRun, figures: Figures) -> None:
    by_metric = history.figures.setdefault(key, {})
    for name, value in figures.items():
        if math.isfinite(value):
            if (series := by_metric.get(name)) is None:
                series = by_metric[name] = Series()
            series.runs.append(run)
            series.values.append(value)


def _in_order(series: Series) -> Series:
    """Imports can come in any order, and two branches may each have imported the same rows."""
    times = [run.time for run in series.runs]
    if all(map(operator.lt, times, times[1:])):
        return series
    points = zip(series.runs, series.values, strict=True)
    distinct = {(run.time, value): run for run, value in points}
    order = sorted(distinct, key=lambda point: point[0])
    return Series([distinct[point] for point in order], array("d", [value for _, value in order]))
