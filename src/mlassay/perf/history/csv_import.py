"""Reading times from CSV with the columns date, benchmark and ms."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mlassay.perf.history.entries import Header, HistoryEntry, HistoryRow
from mlassay.perf.history.series import History, Key
from mlassay.perf.history.spellings import (
    CellError,
    DateOrder,
    DecimalMark,
    read_dates,
    read_numbers,
)
from mlassay.system.errors import BadFileError
from mlassay.system.files import MIB, read_text

CSV_LIMIT = 128 * MIB

_COLUMNS = ("date", "benchmark", "ms")
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_NO_TIME = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}


class Measurement(NamedTuple):
    time: datetime
    benchmark: str
    ms: float


class _Cells(NamedTuple):
    line: int
    date: str
    benchmark: str
    ms: str


@dataclass(frozen=True)
class Sheet:
    measurements: list[Measurement]
    lines_without_time: list[int]


def read_sheet(
    path: Path, date_order: DateOrder | None = None, decimal_mark: DecimalMark | None = None
) -> Sheet:
    """Read the whole file, or else raise an error that names the line."""
    text = read_text(path, CSV_LIMIT)
    delimiter, header_line, header = _find_header(path, text)
    rows = list(_data_rows(path, text, delimiter, header_line, header))
    timed = [row for row in rows if row.ms.lower() not in _NO_TIME]
    if not timed:
        raise BadFileError(f"{path}: has no times below its header")
    if nameless := next((row for row in timed if not row.benchmark or not row.date), None):
        lack = "date" if nameless.benchmark else "benchmark"
        raise BadFileError(f"{path}:{nameless.line}: has a time, but no {lack}")
    # Spreadsheets use semicolons where the comma is the decimal mark, but so do some other tools.
    usual_mark: DecimalMark | None = None if delimiter == ";" else "."
    try:
        dates = read_dates(dict.fromkeys(row.date for row in timed), date_order)
        numbers = read_numbers(dict.fromkeys(row.ms for row in timed), decimal_mark, usual_mark)
    except CellError as error:
        line = next(row.line for row in timed if error.cell in (row.date, row.ms))
        raise BadFileError(f"{path}:{line}: {error}") from error
    return Sheet(
        [Measurement(dates[row.date], row.benchmark, numbers[row.ms]) for row in timed],
        [row.line for row in rows if row.ms.lower() in _NO_TIME],
    )


def entry_of_new(sheet: Sheet, history: History, config: str, machine: str) -> HistoryEntry | None:
    """Return what the history lacks, so that a sheet can be imported again as it grows."""
    known = {
        (point.time, key.benchmark, point.ms)
        for key, points in history.series.items()
        if key == Key(key.benchmark, config, machine)
        for point in points
    }
    fresh = sorted(found for found in dict.fromkeys(sheet.measurements) if found not in known)
    if not fresh:
        return None
    header = Header(
        file_format="mlassay_history_v1",
        kind="import",
        time=fresh[-1].time,
        rows=len(fresh),
        config=config,
        machine=machine,
    )
    return HistoryEntry(
        header, [HistoryRow(name=name, time=time, ms=ms) for time, name, ms in fresh]
    )


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter is the one that splits some line into the three names."""
    for number, line in enumerate(islice(io.StringIO(text, newline=""), _LINES_BEFORE_HEADER), 1):
        for delimiter in _DELIMITERS:
            names = [_column_name(cell) for cell in line.split(delimiter)]
            if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
                raise BadFileError(f"{path}:{number}: has two columns named '{repeated[0]}'")
            if set(_COLUMNS) <= set(names):
                return delimiter, number, _fields(line, delimiter)
    raise BadFileError(
        f"{path}: none of its first {_LINES_BEFORE_HEADER} lines is a header with the columns "
        f"date, benchmark and ms; it starts with {text.lstrip()[:60].splitlines()[:1] or 'nothing'}"
    )


def _fields(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _column_name(cell: str) -> str:
    return re.sub(r"^\W+|\W+$", "", cell).lower()


def _data_rows(
    path: Path, text: str, delimiter: str, header_line: int, header: list[str]
) -> Iterator[_Cells]:
    names = list(map(_column_name, header))
    columns = [names.index(name) for name in _COLUMNS]
    lines = islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ended = header_line
    try:
        for fields in reader:
            line, ended = ended + 1, header_line + reader.line_num
            cells = [" ".join(field.split()) for field in fields] + [""] * len(header)
            if not any(cells) or (cells[0].startswith("#") and not cells[columns[2]]):
                continue
            if any(cells[len(header) :]):
                raise BadFileError(
                    f"{path}:{line}: has more cells than the header; "
                    f"put quotes round any that holds '{delimiter}'"
                )
            row = _Cells(line, *(cells[column] for column in columns))
            if ended > line and not row.ms:
                raise BadFileError(f"{path}:{line}: a quote opens here and takes in later lines")
            if row.ms.lower() != "ms":  # Sheets that were joined repeat their header.
                yield row
    except csv.Error as error:
        raise BadFileError(f"{path}:{ended + 1}: not valid CSV: {error}") from error
