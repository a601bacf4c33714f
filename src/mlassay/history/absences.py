"""What has stopped reporting. Without this, a benchmark that no longer runs would look healthy.

Everything is measured against the history's latest run, never against the clock, so that a check
gives the same answer on any day.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from itertools import pairwise

from mlassay.history.outcomes import Night
from mlassay.history.series import History
from mlassay.history.store import Key, RunSource

_RECENT_NIGHTS = 15
"""A test's usual interval is taken from this many of its latest nights."""
_HOURS_EARLY = 6
"""How much sooner than its usual interval a result is missed: jobs start at different hours."""


@dataclass(frozen=True)
class Absence:
    key: Key
    last_report: datetime
    """When the benchmark last had a time, or the test last ended."""
    timed: bool
    still_runs: bool = False
    """It still runs, but gives no time."""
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


def silent_sources(history: History, absences: Iterable[Absence]) -> dict[RunSource, date]:
    """Return the configs of which nothing at all reports any more, with their last nights."""
    gone = {absence.key: absence for absence in absences if not absence.still_runs}
    alive = {key.source for key in history.keys if key not in gone}
    silent: dict[RunSource, date] = {}
    for key, absence in gone.items():
        if key.source not in alive and not absence.is_explained:
            silent[key.source] = max(absence.last_night, silent.get(key.source, date.min))
    return dict(sorted(silent.items()))


def unfinished_nights(history: History) -> Iterator[tuple[RunSource, Night]]:
    """Yield the latest night of each config that is current, if results are missing from it."""
    for source, nights in sorted(history.nights.items()):
        if nights[-1].unfinished and not _is_overdue(history, [night.start for night in nights]):
            yield source, nights[-1]


def _absence_of(history: History, key: Key) -> Absence | None:
    timed, ended = _timed_runs(history, key), _tested_nights(history, key)
    still_runs = bool(ended) and not _is_missed(history, key, ended)
    if timed and (
        history.last_untimed.get(key, timed[-1]) > timed[-1] or _is_missed(history, key, timed)
    ):
        return Absence(key, timed[-1], timed=True, still_runs=still_runs)
    if ended and not timed and not still_runs:
        return Absence(key, ended[-1], timed=False)
    return None


def _timed_runs(history: History, key: Key) -> list[datetime]:
    """Return the starts of the runs that gave it a time."""
    if key not in history.series:
        return []
    return [run.time for run in history.series[key].runs]


def _tested_nights(history: History, key: Key) -> list[datetime]:
    """Return the starts of the nights on which it had an outcome."""
    if key not in history.timelines:
        return []
    nights = history.nights[key.source]
    return [nights[night].start for night in history.timelines[key].nights()]


def _is_missed(history: History, key: Key, reports: list[datetime]) -> bool:
    """A test is not missed just because later runs were interrupted before they reached it."""
    nights = history.nights.get(key.source, [])[-_RECENT_NIGHTS:]
    later = [night for night in nights if night.date > reports[-1].date()]
    if later and all(night.unfinished for night in later):
        return _is_overdue(history, [night.start for night in nights])
    return _is_overdue(history, reports)


def _is_overdue(history: History, reports: list[datetime]) -> bool:
    """The usual interval is the second longest recent one: it covers weekends, not an outage."""
    assert history.newest
    days = sorted(set(map(datetime.toordinal, reports)))[-_RECENT_NIGHTS:]
    intervals = sorted(later - earlier for earlier, later in pairwise(days))
    usual = min(intervals[-2:], default=1)
    return history.newest - reports[-1] > timedelta(days=usual, hours=-_HOURS_EARLY)


def _took_over(history: History, other: Key, absence: Absence) -> bool:
    """Tell whether `other` reported after the absent one stopped, and not on its last night."""
    reports = _timed_runs if absence.timed else _tested_nights
    dates = {time.date() for time in reports(history, other)}
    return absence.last_night not in dates and max(dates, default=date.min) > absence.last_night


def _retirement(history: History, absence: Absence) -> str | None:
    """A retirement lapses if the benchmark reports again."""
    for acceptance in history.acceptances.get(absence.key, []):
        if acceptance.metric is None and acceptance.time > absence.last_report:
            return acceptance.reason
    return None
