"""Importing times that other tools measured, from CSV or from Google Benchmark's JSON.

Each reader returns an `Imported`, and `entry_of_new` turns that into an entry for the store.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mlassay.errors import BadFileError
from mlassay.history.series import History, is_same_measurement, misdated_from
from mlassay.history.spellings import (
    MS_PER_UNIT,
    CellError,
    DateOrder,
    DecimalMark,
    in_ms,
    read_dates,
    read_numbers,
    split_unit,
    unit_named,
)
from mlassay.history.store import Header, HistoryEntry, HistoryRow, Key
from mlassay.records import parse_stored
from mlassay.storage.files import MIB, read_text
from mlassay.text.spreadsheets import SheetHeader, find_header, refuse_repeated_columns, rows_below

IMPORT_LIMIT = 128 * MIB

_TIME_WORDS = {"time", "latency", "duration", "value"}
_UNIT_COLUMNS = {"unit", "units", "time_unit"}
_NO_TIME = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}
_AGGREGATE = re.compile(r"(.+)_(mean|median|stddev|cv|BigO|RMS)")


class ImportedTime(NamedTuple):
    time: datetime
    benchmark: str
    ms: float


@dataclass(frozen=True)
class Imported:
    measurements: list[ImportedTime]
    without_time: list[str]
    """Where the rows are that have no time, such as "line 7"."""


def entry_of_new(
    imported: Imported, history: History, config: str, machine: str
) -> HistoryEntry | None:
    """Return what the history lacks, so that a file can be imported again as it grows."""
    stored: dict[tuple[str, date], list[tuple[datetime, float]]] = defaultdict(list)
    for name in {measurement.benchmark for measurement in imported.measurements}:
        if times := history.series.get(Key(name, config, machine)):
            for run, ms in zip(times.runs, times.values.tolist(), strict=True):
                stored[name, run.time.date()].append((run.time, ms))
    fresh = []
    for measurement in sorted(set(imported.measurements)):
        time, name, ms = measurement
        that_night = stored[name, time.date()]
        if twin := next((one for one in that_night if is_same_measurement(one, (time, ms))), None):
            that_night.remove(twin)  # A second row like it is a second run.
        else:
            fresh.append(measurement)
    if not fresh:
        return None
    rows = [HistoryRow(name=name, time=time, ms=ms) for time, name, ms in fresh]
    header = Header(
        file_format="mlassay_history_v1",
        kind="import",
        time=max(fresh).time,
        rows=len(rows),
        config=config,
        machine=machine,
    )
    return HistoryEntry(header, rows)


class _Cells(NamedTuple):
    line: int
    date: str
    benchmark: str
    time: str
    unit: str


def read_csv(
    path: Path,
    date_order: DateOrder | None = None,
    decimal_mark: DecimalMark | None = None,
    unit: str | None = None,
) -> Imported:
    """Read the columns date, benchmark and a time. Any error names its line.

    `unit` is for times whose cell, row and header all name none.
    """
    text = read_text(path, IMPORT_LIMIT)
    layout = find_header(
        path, text, _is_header, "date, benchmark and a time, such as ms or seconds"
    )
    time_column = _time_column(path, layout)
    rows = list(_data_rows(path, text, layout, time_column))
    timed = [row for row in rows if row.time.lower() not in _NO_TIME]
    if not timed:
        raise BadFileError(f"{path}: has no times below its header")
    for row in timed:
        if not row.benchmark:
            raise BadFileError(f"{path}:{row.line}: has a time, but no benchmark")
        if not row.date:
            raise BadFileError(f"{path}:{row.line}: has a time, but no date")
    header_unit = _unit_of_column(layout.names[time_column])
    if unit and header_unit not in (None, unit):
        raise BadFileError(f"{path}:{layout.line}: says {header_unit}, but --unit says {unit}")
    # Spreadsheets use semicolons where the comma is the decimal mark, but so do some other tools.
    usual_mark: DecimalMark | None = None if layout.delimiter == ";" else "."
    try:
        dates = read_dates(dict.fromkeys(row.date for row in timed), date_order)
        numbers = read_numbers(dict.fromkeys(row.time for row in timed), decimal_mark, usual_mark)
    except CellError as error:
        line = next(row.line for row in timed if error.cell in (row.date, row.time))
        raise BadFileError(f"{path}:{line}: {error}") from error
    if misdated := misdated_from(dates.values()):
        row = next(row for row in timed if dates[row.date] == misdated)
        raise BadFileError(f"{path}:{row.line}: '{row.date[:60]}' is far in the future")
    measurements = []
    for row in timed:
        ms = in_ms(numbers[row.time], _unit_of_row(path, row, header_unit or unit))
        if not 0 < ms < math.inf:
            raise BadFileError(f"{path}:{row.line}: '{row.time[:60]}' is out of range")
        measurements.append(ImportedTime(dates[row.date], row.benchmark, ms))
    lines = [f"line {row.line}" for row in rows if row.time.lower() in _NO_TIME]
    return Imported(measurements, lines)


def _unit_of_row(path: Path, row: _Cells, of_column: str | None) -> str:
    if unit := split_unit(row.time)[1]:
        return unit
    if row.unit:
        if row.unit in MS_PER_UNIT:
            return row.unit
        if unit := unit_named(row.unit):
            return unit
        raise BadFileError(f"{path}:{row.line}: '{row.unit[:60]}' is not a unit of time")
    if of_column is None:
        raise BadFileError(f"{path}:{row.line}: '{row.time[:60]}' has no unit: give --unit")
    return of_column


def _time_column(path: Path, header: SheetHeader) -> int:
    times = _time_columns(header.names)
    refuse_repeated_columns(path, header, ("date", "benchmark", *times))
    if len(times) > 1:
        choices = " and ".join(f"'{name}'" for name in times)
        raise BadFileError(f"{path}:{header.line}: {choices} may each be the time: keep one")
    return header.names.index(times[0])


def _is_header(names: list[str]) -> bool:
    return {"date", "benchmark"} <= set(names) and bool(_time_columns(names))


def _time_columns(names: list[str]) -> list[str]:
    """Return the best candidates: "ms", else any that names a unit, else one such as "time"."""
    if "ms" in names:
        return ["ms"]
    with_unit = [name for name in names if _unit_of_column(name)]
    return with_unit or [name for name in names if name in _TIME_WORDS]


def _unit_of_column(name: str) -> str | None:
    """Read the unit in "seconds", "time (s" or "latency_us". A rate such as "items/s" has none."""
    *before, last = re.split(r"[\s_(\[]+", name)
    return None if "per" in before else unit_named(last)


def _data_rows(path: Path, text: str, header: SheetHeader, time_column: int) -> Iterator[_Cells]:
    names = header.names
    # Where there is no column of units, the empty cell past the last one stands in for it.
    unit_column = len(names)
    if not _unit_of_column(names[time_column]):
        unit_column = next(
            (i for i, name in enumerate(names) if name in _UNIT_COLUMNS), unit_column
        )
    columns = [names.index("date"), names.index("benchmark"), time_column, unit_column]
    for line, cells in rows_below(path, text, header, time_column):
        yield _Cells(line, *(cells[column] for column in columns))


class _GoogleContext(BaseModel):
    date: str


class _GoogleRow(BaseModel):
    name: str
    run_name: str | None = None
    run_type: str | None = None
    aggregate_name: str | None = None
    real_time: float | None = None
    time_unit: Literal["ns", "us", "ms", "s"] = "ns"
    error_occurred: bool = False
    skipped: bool = False
    calls: float | None = None
    percent: float | None = None

    @property
    def is_dispatch(self) -> bool:
        """IREE's --dispatch_statistics adds a row for each dispatch, with these two counters."""
        return self.calls is not None and self.percent is not None

    @property
    def benchmark_and_aggregate(self) -> tuple[str, str | None]:
        """Old releases, and tools that pass the rows on, say both in the name alone."""
        if self.run_name and self.aggregate_name:
            return self.run_name, self.aggregate_name
        if self.run_type != "iteration" and (found := _AGGREGATE.fullmatch(self.name)):
            return found[1], found[2]
        return self.run_name or self.name, self.aggregate_name

    @property
    def ms(self) -> float | None:
        if self.error_occurred or self.skipped or self.real_time is None:
            return None
        return in_ms(self.real_time, self.time_unit) if 0 < self.real_time < math.inf else None


class _GoogleReport(BaseModel):
    context: _GoogleContext
    benchmarks: list[_GoogleRow]


def read_google_benchmark(path: Path, date_order: DateOrder | None = None) -> Imported:
    """Read what `iree-benchmark-module` also writes. A time is the median of the wall times."""
    text = read_text(path, IMPORT_LIMIT)
    report = parse_stored(text, _GoogleReport, f"{path} is not Google Benchmark's JSON")
    try:
        (time,) = read_dates([report.context.date], date_order).values()
    except CellError as error:
        raise BadFileError(f"{path}: context.date: {error}") from error

    times: dict[str, dict[str | None, list[float]]] = {}
    for row in report.benchmarks:
        name, aggregate = row.benchmark_and_aggregate
        if not row.is_dispatch and aggregate in (None, "median", "mean"):
            by_aggregate = times.setdefault(name, defaultdict(list))
            if row.ms is not None:
                by_aggregate[aggregate].append(row.ms)
    measurements, without_time = [], []
    for name, by_aggregate in times.items():
        # --benchmark_report_aggregates_only leaves the repetitions out.
        if found := by_aggregate[None] or by_aggregate["median"] or by_aggregate["mean"]:
            measurements.append(ImportedTime(time, name, median(found)))
        else:
            without_time.append(name)
    if not measurements:
        raise BadFileError(f"{path}: none of its benchmarks has a time")
    return Imported(measurements, without_time)
