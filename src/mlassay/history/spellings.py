"""Dates, numbers and units as people and spreadsheets spell them.

A column is read as a whole, because one cell often shows what the others mean: 25/03/2026 shows
that 01/02/2026 is in February. A column that stays ambiguous is refused.
"""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal
from unicodedata import normalize

from dateutil import parser

from mlassay.history.store import in_utc

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]

MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4}

_YEAR_FIRST = re.compile(r"\D*(\d{4})")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)[-/.]")
_SHORT_DATE = re.compile(r"(\d\d)([-/.]) ?(\d\d?)[-/.] ?(\d\d?)(?!\d)")
# dateutil reads "GMT+2" as POSIX does, two hours behind. People mean two hours ahead.
_UTC_BEFORE_OFFSET = re.compile(r"(UTC|GMT)(?=[-+]\d)")
_SERIAL = re.compile(r"[3-6]\d{4}([.,]\d+)?")
_SERIAL_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}\b)")
_UNIT_WORDS = {
    "ns": "ns|nsecs?|nanos|nanoseconds?",
    "us": "[u\u03bc]s|[u\u03bc]secs?|micros|microseconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins|minutes?",  # A column named "min" is usually the least of several times.
}
_UNIT_SUFFIX = re.compile(r"(?<=[\d.,])\s*([^\W\d]+)$")
_NUMBERS = {
    mark: re.compile(rf"\+?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}


class CellError(Exception):
    """A cell cannot be read. The caller knows its line."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(f"'{cell[:60]}' {problem}")
        self.cell = cell


def read_dates(cells: Collection[str], order: DateOrder | None) -> dict[str, datetime]:
    """Return each cell's time. One without a zone is taken as UTC."""
    order = order or _date_order(cells)
    return {cell: _date(cell, order) for cell in cells}


def read_numbers(
    cells: Collection[str], mark: DecimalMark | None, usual: DecimalMark | None
) -> dict[str, float]:
    """Return each cell's positive number. `usual` is the mark to assume if no cell shows it."""
    mark = mark or _decimal_mark(cells, usual)
    numbers = {}
    for cell in cells:
        number = _number(cell, mark)
        if number is None or not 0 < number < math.inf:
            raise CellError(cell, f"is not a time above zero, with '{mark}' as decimal mark")
        numbers[cell] = number
    return numbers


def unit_named(word: str) -> str | None:
    """Return the key of `MS_PER_UNIT` that a word such as "seconds" stands for."""
    word = normalize("NFKC", word).lower()
    for unit, pattern in _UNIT_WORDS.items():
        if re.fullmatch(pattern, word):
            return unit
    return None


def split_unit(cell: str) -> tuple[str, str | None]:
    """Split "1.5 sec" into "1.5" and "s". A cell that ends in no unit stays whole."""
    cell = normalize("NFKC", cell)
    if found := _UNIT_SUFFIX.search(cell):
        unit = "min" if found[1] == "min" else unit_named(found[1])
        if unit:
            return cell[: found.start()], unit
    return cell, None


def in_ms(number: float, unit: str) -> float:
    if unit == "ms":
        return number
    return float(f"{number * MS_PER_UNIT[unit]:.14g}")  # So that 0.2064 s is exactly 206.4 ms.


def _date_order(cells: Collection[str]) -> DateOrder:
    if cell := _with_doubtful_year(cells):
        raise CellError(cell, "may have the year or the day first: give --date-order")
    ambiguous = None
    for cell in cells:
        if found := _DAY_AND_MONTH.match(cell):
            first, second = int(found[1]), int(found[3])
            if max(first, second) > 12:
                return "dmy" if first > 12 else "mdy"
            if first != second and found[2] != ".":  # Dots are only used with the day first.
                ambiguous = ambiguous or cell
    if ambiguous:
        raise CellError(ambiguous, "may have the day or the month first: give --date-order")
    return "dmy"


def _with_doubtful_year(cells: Collection[str]) -> str | None:
    """Return a cell such as 26-03-24, unless the column shows that its year comes last.

    Nights lie close together, so a year varies less than a day does.
    """
    short = [found for cell in cells if (found := _SHORT_DATE.match(cell))]
    if not short or not all(int(f[1]) > 12 >= int(f[3]) and 1 <= int(f[4]) <= 31 for f in short):
        return None
    firsts, lasts = ({found[group] for found in short} for group in (1, 4))
    if len(firsts) == len(lasts) and short[0][2] == ".":  # With dots, the day is usually first.
        return None
    return short[0].string if len(firsts) <= len(lasts) else None


def _date(cell: str, order: DateOrder) -> datetime:
    if _SERIAL.fullmatch(cell):  # A spreadsheet's count of days, from a cell without a format.
        return _SERIAL_EPOCH + timedelta(seconds=round(float(cell.replace(",", ".")) * 86400))
    try:
        century = "20" if order == "ymd" and _SHORT_DATE.match(cell) else ""
        return in_utc(_parse_date(century + cell, order))
    except (ValueError, ArithmeticError) as error:
        note = f" in the order {order}" if _DAY_AND_MONTH.match(cell) else ""
        raise CellError(cell, f"is not a date{note}: write it as 2026-03-25") from error


def _parse_date(cell: str, order: DateOrder) -> datetime:
    """dateutil fills in missing fields, and swaps those that do not fit. Both are refused here."""

    def offset_of(zone: str | None, seconds: int | None) -> int | None:
        if zone and seconds is None:
            raise CellError(cell, f"has the time zone {zone}: write it as an offset, like -05:00")
        return seconds

    parse = partial(parser.parse, _UTC_BEFORE_OFFSET.sub("", cell), tzinfos=offset_of)
    if order == "ymd" and _DAY_AND_MONTH.match(cell):
        raise ValueError(cell)
    dayfirst = order == "dmy" and bool(_DAY_AND_MONTH.match(cell))
    time = parse(dayfirst=dayfirst, default=datetime(2000, 1, 1))
    if found := _YEAR_FIRST.match(cell):
        in_order = time.year == int(found[1])
    elif found := _DAY_AND_MONTH.match(cell):
        in_order = (time.day if dayfirst else time.month) == int(found[1])
    else:  # It should name its month, and then the order makes no difference.
        in_order = time == parse(dayfirst=True, default=datetime(2000, 1, 1))
    if not in_order or time != parse(dayfirst=dayfirst, default=datetime(2004, 3, 3)):
        raise ValueError(cell)
    return time


def _decimal_mark(cells: Collection[str], usual: DecimalMark | None) -> DecimalMark:
    ambiguous = None
    for cell in cells:
        with_point, with_comma = _number(cell, "."), _number(cell, ",")
        if (with_point is None) != (with_comma is None):
            return "," if with_point is None else "."
        if with_point != with_comma and not (usual and usual in cell):
            ambiguous = ambiguous or cell
    if ambiguous:
        raise CellError(ambiguous, "may have decimals or thousands: give --decimal-mark")
    return usual or "."


def _number(cell: str, mark: DecimalMark) -> float | None:
    text = _GROUPING.sub("", split_unit(cell)[0])
    if _NUMBERS[mark].fullmatch(text):
        with suppress(ValueError):
            thousands = "," if mark == "." else "."
            return float(text.replace(thousands, "").replace(mark, "."))
    return None
