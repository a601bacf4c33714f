"""Accepting shifts and retiring benchmarks: which series, and where each baseline restarts."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

from mlassay.config.reading import did_you_mean
from mlassay.errors import UnfitError
from mlassay.history.absences import find_absences
from mlassay.history.findings import Analysis, FindingStatus
from mlassay.history.series import History
from mlassay.history.store import Header, HistoryEntry, HistoryRow, Key
from mlassay.metrics import TIME, Metric


class Restart(NamedTuple):
    key: Key
    time: datetime
    metric: Metric | None
    """None retires the benchmark."""
    since: datetime | None = None
    """Regressions that were over before this stay open."""


def select_keys(
    keys: Sequence[Key], patterns: Sequence[str], config: str | None, machine: str | None
) -> set[Key]:
    """Return what the names or globs stand for. One that names nothing is refused."""
    there = [key for key in keys if config in (None, key.config) and machine in (None, key.machine)]
    names = {key.benchmark for key in there}
    chosen: set[str] = set()
    for pattern in patterns:
        # A name may itself hold brackets or stars, so it is tried as it is first.
        if pattern in names:
            named = {pattern}
        else:
            named = {name for name in names if fnmatchcase(name, pattern)}
        if not named:
            where = " with that config and machine" if config or machine else ""
            raise UnfitError(f"no series is named '{pattern}'{where}{did_you_mean(pattern, names)}")
        chosen |= named
    return {key for key in there if key.benchmark in chosen}


def restart_of(analysis: Analysis, night: date | None, planned: Metric) -> Restart | None:
    """Return the first night at the level of the latest regression, or of the one on `night`.

    If the `planned` metric has none on `night`, it is that night: the shift is known beforehand.
    With a `night`, only that night's shift is accepted.
    """
    regressions = [finding for finding in analysis.findings if finding.status.is_unresolved]
    if night:
        regressions = [finding for finding in regressions if finding.first.time.date() == night]
    else:  # An unconfirmed one may be a spike, so it is only accepted by its date.
        regressions = [one for one in regressions if one.status is not FindingStatus.UNCONFIRMED]
    if regressions:
        latest = regressions[-1]
        since = latest.first.time if night else None
        return Restart(analysis.key, latest.first_new.time, analysis.metric, since)
    if night and analysis.metric is planned:
        midnight = datetime(night.year, night.month, night.day, tzinfo=UTC)
        return Restart(analysis.key, midnight, planned, midnight)
    return None


def retirements(history: History, keys: set[Key]) -> list[Restart]:
    """Return a restart just after the last report of each of these that has stopped reporting."""
    return [
        Restart(absence.key, absence.last_report + timedelta(seconds=1), None)
        for absence in find_absences(history)
        if absence.key in keys and absence.retired is None
    ]


def acceptance_entries(restarts: Sequence[Restart], reason: str) -> list[HistoryEntry]:
    groups = defaultdict(list)
    for key, time, metric, since in restarts:
        row = HistoryRow(name=key.benchmark, time=time, accepted_since=since)
        if metric is None:
            row["retired"] = True
        elif metric is not TIME:
            row["accepted_metric"] = metric.name
        groups[key.source].append(row)
    latest = max(restart.time for restart in restarts)
    entries = []
    for (config, machine), rows in groups.items():
        header = Header(
            file_format="mlassay_history_v1",
            kind="acceptance",
            time=latest,
            rows=len(rows),
            config=config,
            machine=machine,
            reason=reason,
        )
        entries.append(HistoryEntry(header, rows))
    return entries
