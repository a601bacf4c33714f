"""The stored files, folded into series of times and into the course of each test."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from mlassay.perf.history.entries import Header, HistoryRow
from mlassay.perf.history.store import read_file, stored_files
from mlassay.records import Outcome
from mlassay.system.errors import BadFileError


class Key(NamedTuple):
    """Times from different configs or machines are never put in one series."""

    benchmark: str
    config: str
    machine: str

    def __str__(self) -> str:
        where = ", ".join(filter(None, (self.config, self.machine)))
        return f"{self.benchmark} [{where}]" if where else self.benchmark


class Point(NamedTuple):
    time: datetime
    ms: float
    run: Header


class Acceptance(NamedTuple):
    time: datetime
    """Where the baseline restarts."""
    reason: str


@dataclass
class Course:
    """How one test has fared."""

    latest: HistoryRow
    since: datetime
    """When it began to end as it now does."""
    first_error: float | None


@dataclass
class History:
    series: dict[Key, list[Point]] = field(default_factory=lambda: defaultdict(list))
    acceptances: dict[Key, list[Acceptance]] = field(default_factory=lambda: defaultdict(list))
    courses: dict[Key, Course] = field(default_factory=dict)
    outcomes: dict[str, dict[date, Counter[Outcome]]] = field(default_factory=dict)
    """By config, then by night."""
    untimed_since: dict[Key, datetime] = field(default_factory=dict)
    """Series whose latest benchmarks ended without a time."""


def load_history(folder: Path, *, missing_ok: bool = False) -> History:
    files = stored_files(folder)
    if not files and not missing_ok:
        raise BadFileError(f"{folder} holds no history: fill it with 'history add' or 'import'")
    history = History()
    for path in files:
        header, rows = read_file(path)
        for row in rows:
            _fold(history, header, row)
    for key, points in history.series.items():
        # Two branches may each have imported the same rows.
        distinct = {(point.time, point.ms): point for point in points}
        history.series[key] = sorted(distinct.values(), key=lambda point: point.time)
    history.series = dict(sorted(history.series.items()))
    return history


def _fold(history: History, header: Header, row: HistoryRow) -> None:
    key, time = Key(row.name, header.config, header.machine), row.time or header.time
    if header.kind == "acceptance":
        history.acceptances[key].append(Acceptance(time, header.reason or ""))
    if row.ms is not None:
        history.series[key].append(Point(time, row.ms, header))
        history.untimed_since.pop(key, None)
    elif header.kind == "benchmarks" and key in history.series:
        history.untimed_since.setdefault(key, time)
    if row.outcome is not None:
        nights = history.outcomes.get(header.config) or defaultdict(Counter)
        nights[time.date()][row.outcome] += 1
        history.outcomes[header.config] = nights
        _follow(history.courses, key, row, time)


def _follow(courses: dict[Key, Course], key: Key, row: HistoryRow, time: datetime) -> None:
    if (course := courses.get(key)) is None:
        courses[key] = Course(row, time, row.error)
        return
    if row.outcome is not course.latest.outcome:
        course.since = time
    if course.first_error is None:
        course.first_error = row.error
    course.latest = row
