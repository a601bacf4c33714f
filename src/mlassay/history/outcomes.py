"""How each test ended on each night, and which nights are incomplete.

A night is a UTC date. A test counts once in it, however many runs there were.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from mlassay.history.store import Header, HistoryRow, Key, RunSource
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

    @cached_property
    def start(self) -> datetime:
        """Of its latest run."""
        return self.headers[-1].time


class NightResult(NamedTuple):
    outcome: Outcome
    extent: Extent | None
    cause: str | None


@dataclass
class OutcomeSpan:
    """Successive nights on which a test ended in one way, as indices into its source's nights."""

    first: int
    last: int
    ending: NightResult


@dataclass
class Timeline:
    """One test's outcomes over all nights."""

    spans: list[OutcomeSpan] = field(default_factory=list)

    def nights(self) -> list[int]:
        nights: list[int] = []
        for span in self.spans:
            nights += range(span.first, span.last + 1)
        return nights


_NightFiles = list[tuple[Header, list[HistoryRow]]]


class NightCollector:
    """Groups the stored runs into nights, and follows each test through them.

    Give it each file through `add`, oldest first, and then call `finish`. Only the files of the
    current night are held in memory. When the date changes, they become one `Night` for each
    config and machine, and extend the `Timeline` of each of their tests.
    """

    def __init__(self) -> None:
        self.nights: dict[RunSource, list[Night]] = defaultdict(list)
        self.timelines: dict[Key, Timeline] = {}
        self._spans: dict[RunSource, dict[str, list[OutcomeSpan]]] = defaultdict(dict)
        self._tonight: _NightFiles = []

    def add(self, header: Header, rows: list[HistoryRow]) -> None:
        if self._tonight and self._tonight[0][0].time.date() != header.time.date():
            self._close_night()
        self._tonight.append((header, rows))

    def finish(self) -> None:
        self._close_night()
        self._note_missing_shards()
        for source, by_name in self._spans.items():
            for name, spans in by_name.items():
                self.timelines[Key(name, *source)] = Timeline(spans)

    def _close_night(self) -> None:
        by_source: dict[RunSource, _NightFiles] = defaultdict(list)
        for header, rows in self._tonight:
            by_source[RunSource(header.config, header.machine)].append((header, rows))
        unfinished = [
            header
            for header, rows in self._tonight
            if header.incomplete and not _was_rerun(header, rows, self._tonight)
        ]
        for source, entries in by_source.items():
            night = Night(entries[0][0].time.date(), [header for header, _ in entries])
            night.runs = _most_runs(entries)
            affecting = [
                header for header in unfinished if self._is_affected(header, source, night)
            ]
            night.unfinished = list(dict.fromkeys(header.incomplete or "" for header in affecting))
            self.nights[source].append(night)
            self._extend(source, _deciding_rows(entries))
        self._tonight = []

    def _is_affected(self, unfinished: Header, source: RunSource, night: Night) -> bool:
        """An unfinished run also affects the usual configs that it did not reach."""
        if unfinished in night.headers:
            return True
        if not self.nights[source]:
            return False
        usual = {header.kind for header in self.nights[source][-1].headers}
        return unfinished.kind in usual - {header.kind for header in night.headers}

    def _extend(self, source: RunSource, rows: list[HistoryRow]) -> None:
        by_name, night = self._spans[source], len(self.nights[source]) - 1
        for row in rows:
            spans = by_name.setdefault(row["name"], [])
            outcome, extent, cause = ending = row["outcome"], row.get("extent"), row.get("cause")
            if spans and spans[-1].last == night - 1 and spans[-1].ending == ending:
                spans[-1].last = night
            elif outcome:
                spans.append(OutcomeSpan(night, night, NightResult(outcome, extent, cause)))

    def _note_missing_shards(self) -> None:
        """The shards of one run can start on different machines, and either side of midnight."""
        nights = list(chain.from_iterable(self.nights.values()))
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


def _most_runs(entries: _NightFiles) -> int:
    """A run is one, though it was stored unfinished and finished, or as shards and merged."""
    if len(entries) == 1:
        return 1
    shard_starts = {header.time for header, _ in entries if header.shard}
    starts = defaultdict(set)
    for header, rows in entries:
        if header.shard or header.time not in shard_starts:
            for row in rows:
                starts[header.kind, row["name"]].add(header.time)
    return max(map(len, starts.values()), default=1)


def _was_rerun(unfinished: Header, rows: list[HistoryRow], tonight: _NightFiles) -> bool:
    """Tell whether a finished run, that night and no earlier, did all that this one did."""
    names = {row["name"] for row in rows}
    for header, others in tonight:
        if header.incomplete or header.kind != unfinished.kind or header.time < unfinished.time:
            continue
        if header.time == unfinished.time and unfinished.config in ("", header.config):
            return True
        if names and header.config == unfinished.config and names <= {r["name"] for r in others}:
            return True
    return False


def _deciding_rows(entries: _NightFiles) -> list[HistoryRow]:
    """A later run replaces an earlier one. Between a test and its benchmark, the worse counts."""
    if len(entries) == 1:
        return entries[0][1]
    latest: dict[tuple[str, str], HistoryRow] = {}
    for header, rows in entries:
        for row in rows:
            if earlier := latest.get((header.kind, row["name"])):
                if row["outcome"] is Outcome.SKIPPED:
                    continue  # A skip says nothing new about a test that ran.
                if (outcome := earlier["outcome"]) and not outcome.green and not row.get("cause"):
                    row["cause"] = f"an earlier run that night ended as {outcome}"
            latest[header.kind, row["name"]] = row
    deciding: dict[str, HistoryRow] = {}
    for (_, name), row in latest.items():
        if _SEVERITY[row["outcome"]] < _SEVERITY[deciding.setdefault(name, row)["outcome"]]:
            deciding[name] = row
    return list(deciding.values())
