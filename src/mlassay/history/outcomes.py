"""How each test ended on each night, and which nights were not whole.

A night is a UTC date. A test counts once in it, however many runs there were.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import NamedTuple

from mlassay.history.entries import Header, HistoryRow, Key, Source
from mlassay.records import Extent, Outcome

_SHARDS_APART = timedelta(hours=18)
_SEVERITY: dict[Outcome | None, int] = {outcome: rank for rank, outcome in enumerate(Outcome)}


@dataclass
class Night:
    """What one config did on one machine in one night."""

    date: date
    headers: list[Header]
    runs: int = 1
    """The most often that any one test was run."""
    unfinished: list[str] = field(default_factory=list)
    """Why results are missing, if any are."""

    @property
    def start(self) -> datetime:
        """Of its latest run."""
        return self.headers[-1].time


class Ending(NamedTuple):
    outcome: Outcome
    extent: Extent | None
    cause: str | None


@dataclass
class Span:
    """Successive nights on which a test ended in one way, as indices into its source's nights."""

    first: int
    last: int
    ending: Ending


@dataclass
class Course:
    """How one test has fared."""

    latest: HistoryRow
    spans: list[Span] = field(default_factory=list)

    def nights(self) -> list[int]:
        return [night for span in self.spans for night in range(span.first, span.last + 1)]


_Entries = list[tuple[Header, list[HistoryRow]]]


class Outcomes:
    """Takes runs oldest first through `add`. `finish` completes `nights` and `courses`."""

    def __init__(self) -> None:
        self.nights: dict[Source, list[Night]] = defaultdict(list)
        self.courses: dict[Key, Course] = {}
        self._tonight: _Entries = []

    def add(self, header: Header, rows: list[HistoryRow]) -> None:
        if self._tonight and self._tonight[0][0].time.date() != header.time.date():
            self._close_night()
        self._tonight.append((header, rows))

    def finish(self) -> None:
        self._close_night()
        self._note_missing_shards()

    def _close_night(self) -> None:
        by_source: dict[Source, _Entries] = defaultdict(list)
        for header, rows in self._tonight:
            by_source[Source(header.config, header.machine)].append((header, rows))
        cut_short = [
            header
            for header, rows in self._tonight
            if header.incomplete and not _was_made_up(header, rows, self._tonight)
        ]
        for source, entries in by_source.items():
            night = Night(entries[0][0].time.date(), [header for header, _ in entries])
            night.runs = _most_runs(entries)
            concerned = [header for header in cut_short if self._concerns(header, source, night)]
            night.unfinished = list(dict.fromkeys(header.incomplete or "" for header in concerned))
            self.nights[source].append(night)
            for name, row in _deciding_rows(entries).items():
                self._extend(Key(name, *source), len(self.nights[source]) - 1, row)
        self._tonight = []

    def _concerns(self, unfinished: Header, source: Source, night: Night) -> bool:
        """A run that was cut short holds nothing of the configs that it did not get to."""
        if unfinished in night.headers:
            return True
        usual = {header.kind for before in self.nights[source][-1:] for header in before.headers}
        return unfinished.kind in usual - {header.kind for header in night.headers}

    def _extend(self, key: Key, night: int, row: HistoryRow) -> None:
        assert row.outcome
        course = self.courses.get(key) or self.courses.setdefault(key, Course(row))
        course.latest = row
        spans, ending = course.spans, Ending(row.outcome, row.extent, row.cause)
        if spans and spans[-1].last == night - 1 and spans[-1].ending == ending:
            spans[-1].last = night
        else:
            spans.append(Span(night, night, ending))

    def _note_missing_shards(self) -> None:
        """The shards of one run can start on different machines, and either side of midnight."""
        nights = [night for of_source in self.nights.values() for night in of_source]
        seen = defaultdict(set)
        for night in nights:
            for header in night.headers:
                if header.shard:
                    seen[header.shard.plan, header.shard.index].add(header.time)
        for night in nights:
            latest_of_plan = {h.shard.plan: (h.time, h.shard) for h in night.headers if h.shard}
            for time, shard in latest_of_plan.values():
                for index in range(1, shard.count + 1):
                    starts = seen[shard.plan, index]
                    if not any(abs(start - time) < _SHARDS_APART for start in starts):
                        night.unfinished.append(f"shard {index}/{shard.count} is missing")


def _most_runs(entries: _Entries) -> int:
    """A run that was stored both unfinished and finished is still one run."""
    distinct = {(h.kind, row.name, h.time) for h, rows in entries for row in rows}
    return max(Counter((kind, name) for kind, name, _ in distinct).values(), default=1)


def _was_made_up(unfinished: Header, rows: list[HistoryRow], tonight: _Entries) -> bool:
    """Tell whether a finished run, that night and no earlier, did all that this one did."""
    names = {row.name for row in rows}
    for header, others in tonight:
        if header.incomplete or header.kind != unfinished.kind or header.time < unfinished.time:
            continue
        if header.time == unfinished.time and unfinished.config in ("", header.config):
            return True
        if names and header.config == unfinished.config and names <= {r.name for r in others}:
            return True
    return False


def _deciding_rows(entries: _Entries) -> dict[str, HistoryRow]:
    """A later run replaces an earlier one. Between a test and its benchmark, the worse counts."""
    latest: dict[tuple[str, str], HistoryRow] = {}
    for header, rows in entries:
        for row in rows:
            if earlier := latest.get((header.kind, row.name)):
                if row.outcome is Outcome.SKIPPED:
                    continue  # A skip says nothing new about a test that ran.
                if earlier.outcome and not earlier.outcome.green and not row.cause:
                    row.cause = f"an earlier run that night ended as {earlier.outcome}"
            latest[header.kind, row.name] = row
    deciding: dict[str, HistoryRow] = {}
    for (_, name), row in latest.items():
        if _SEVERITY[row.outcome] < _SEVERITY[deciding.setdefault(name, row).outcome]:
            deciding[name] = row
    return deciding
