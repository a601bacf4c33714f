"""Accepting shifts: choosing the series, and the night at which each one's baseline restarts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase

from mlassay.documents.reading import did_you_mean
from mlassay.perf.history.entries import Header, HistoryEntry, HistoryRow
from mlassay.perf.history.findings import Analysis, Status
from mlassay.perf.history.series import Key
from mlassay.system.errors import UnfitError


def select_series(
    analyses: Sequence[Analysis], patterns: Sequence[str], config: str | None, machine: str | None
) -> list[Analysis]:
    """Return the series that the names or globs stand for. One that names none is refused."""
    there = [
        analysis
        for analysis in analyses
        if config in (None, analysis.key.config) and machine in (None, analysis.key.machine)
    ]
    names = {analysis.key.benchmark for analysis in there}
    chosen: set[str] = set()
    for pattern in patterns:
        # A name may itself hold brackets or stars, so it is tried as it is first.
        named = {pattern} & names or {name for name in names if fnmatchcase(name, pattern)}
        if not named:
            where = " with that config and machine" if config or machine else ""
            raise UnfitError(f"no series is named '{pattern}'{where}{did_you_mean(pattern, names)}")
        chosen |= named
    return [analysis for analysis in there if analysis.key.benchmark in chosen]


def restart_of(analysis: Analysis, night: date | None) -> datetime | None:
    """Return the first night at the level of the latest open regression, or of the one on `night`.

    With no regression on `night` it is that night itself, for a shift that is known beforehand.
    """
    regressions = [
        finding
        for finding in analysis.findings
        if finding.status in (Status.OPEN, Status.SUSPECTED)
        and night in (None, finding.first.time.date())
    ]
    if regressions:
        return regressions[-1].first_new.time
    return datetime(night.year, night.month, night.day, tzinfo=UTC) if night else None


def acceptance_entries(restarts: Mapping[Key, datetime], reason: str) -> list[HistoryEntry]:
    groups = defaultdict(list)
    for key, time in restarts.items():
        groups[key.config, key.machine].append(HistoryRow(name=key.benchmark, time=time))
    return [
        HistoryEntry(
            Header(
                file_format="mlassay_history_v1",
                kind="acceptance",
                time=max(restarts.values()),
                rows=len(rows),
                config=config,
                machine=machine,
                reason=reason,
            ),
            rows,
        )
        for (config, machine), rows in groups.items()
    ]
