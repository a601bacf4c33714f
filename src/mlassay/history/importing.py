"""Times that other tools took: what any of their files comes down to, and what of it is new."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mlassay.history.entries import Header, HistoryEntry, HistoryRow, Key
from mlassay.history.series import History
from mlassay.storage.files import MIB

IMPORT_LIMIT = 128 * MIB


class Measurement(NamedTuple):
    time: datetime
    benchmark: str
    ms: float


@dataclass(frozen=True)
class Imported:
    measurements: list[Measurement]
    without_time: list[str]
    """Where the rows are that have no time, such as "line 7"."""


def entry_of_new(
    imported: Imported, history: History, config: str, machine: str
) -> HistoryEntry | None:
    """Return what the history lacks, so that a file can be imported again as it grows."""
    fresh = set(imported.measurements)
    for name in {measurement.benchmark for measurement in imported.measurements}:
        if times := history.series.get(Key(name, config, machine)):
            for run, ms in zip(times.runs, times.values, strict=True):
                fresh.discard(Measurement(run.time, name, ms))
    if not fresh:
        return None
    rows = [HistoryRow(name=name, time=time, ms=ms) for time, name, ms in sorted(fresh)]
    header = Header(
        file_format="mlassay_history_v1",
        kind="import",
        time=max(fresh).time,
        rows=len(rows),
        config=config,
        machine=machine,
    )
    return HistoryEntry(header, rows)
