"""What has stopped reporting. Without this, a benchmark that no longer runs would look healthy.

Everything is measured against the history's latest run, never against the clock, so that a check
gives the same answer on any day.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from itertools import pairwise

from mlassay.history.entries import Key, Source
from mlassay.history.outcomes import Night
from mlassay.history.series import History

_NIGHTS_OF_HABIT = 15
_HOURS_EARLY = 6
"""How much sooner than its usual interval a result is missed: jobs start at different hours."""


@dataclass(frozen=True)
class Absence:
    key: Key
    last_report: datetime
    """When the benchmark last had a time, or the test last ended."""
    timed: bool
    still_runs: bool = False
    """It ends without a time, but it does end."""
    retired: str | None = None
    """The reason, if someone has said that it is not coming back."""
    moved: bool = False
    """It has gone on under the same config on another machine."""

    @property
    def last_night(self) -> date:
        return self.last_report.date()

    @property
    def is_explained(self) -> bool:
        return self.moved or self.retired is not None


def find_absences(history: History) -> list[Absence]:
    """Return each test or benchmark that is overdue, judging by how often it used to report."""
    on_any_machine = defaultdict(list)
    for key in history.keys:
        on_any_machine[key.benchmark, key.config].append(key)
    absences = []
    for key in history.keys:
        if absence := _absence_of(history, key):
            others = on_any_machine[key.benchmark, key.config]
            moved = any(_took_over(history, other, absence) for other in others)
            absences.append(replace(absence, moved=moved, retired=_retirement(history, absence)))
    return absences


def silent_sources(history: History, absences: Iterable[Absence]) -> dict[Source, date]:
    """Return the configs of which nothing at all reports any more, with their last nights."""
    gone = {absence.key: absence for absence in absences if not absence.still_runs}
    alive = {key.source for key in history.keys if key not in gone}
    silent: dict[Source, date] = {}
    for key, absence in gone.items():
        if key.source not in alive and not absence.is_explained:
            silent[key.source] = max(absence.last_night, silent.get(key.source, date.min))
    return dict(sorted(silent.items()))


def unfinished_nights(history: History) -> Iterator[tuple[Source, Night]]:
    """Yield the latest night of each config that is current, if results are missing from it."""
    for source, nights in sorted(history.nights.items()):
        if nights[-1].unfinished and not _is_overdue(history, [night.start for night in nights]):
            yield source, nights[-1]


def _absence_of(history: History, key: Key) -> Absence | None:
    timed, ended = _reports(history, key, timed=True), _reports(history, key, timed=False)
    still_runs = bool(ended) and not _is_missed(history, key, ended)
    if timed and (key in history.untimed_since or _is_missed(history, key, timed)):
        return Absence(key, timed[-1], timed=True, still_runs=still_runs)
    if ended and not timed and not still_runs:
        return Absence(key, ended[-1], timed=False)
    return None


def _reports(history: History, key: Key, *, timed: bool) -> list[datetime]:
    """Return the starts of the runs that gave it a time, or else of the nights that it ended in."""
    if timed and key in history.series:
        return [run.time for run in history.series[key].runs]
    if not timed and key in history.courses:
        nights = history.nights[key.source]
        return [nights[night].start for night in history.courses[key].nights()]
    return []


def _is_missed(history: History, key: Key, reports: list[datetime]) -> bool:
    """A test that interrupted runs did not reach has not gone. Those runs are reported instead."""
    nights = history.nights.get(key.source, [])[-_NIGHTS_OF_HABIT:]
    later = [night for night in nights if night.date > reports[-1].date()]
    if later and all(night.unfinished for night in later):
        return _is_overdue(history, [night.start for night in nights])
    return _is_overdue(history, reports)


def _is_overdue(history: History, reports: list[datetime]) -> bool:
    """The usual interval is the second longest of late, so weekends count and one outage not."""
    assert history.newest
    days = sorted(set(map(datetime.toordinal, reports)))[-_NIGHTS_OF_HABIT:]
    intervals = sorted(later - earlier for earlier, later in pairwise(days))
    usual = min(intervals[-2:], default=1)
    return history.newest - reports[-1] > timedelta(days=usual, hours=-_HOURS_EARLY)


def _took_over(history: History, other: Key, absence: Absence) -> bool:
    """Hosted runners vary from night to night. A machine that ran alongside is no replacement."""
    dates = {time.date() for time in _reports(history, other, timed=absence.timed)}
    return absence.last_night not in dates and max(dates, default=date.min) > absence.last_night


def _retirement(history: History, absence: Absence) -> str | None:
    """A retirement lapses if the benchmark reports again."""
    for acceptance in history.acceptances.get(absence.key, []):
        if acceptance.metric is None and acceptance.time > absence.last_report:
            return acceptance.reason
    return None
