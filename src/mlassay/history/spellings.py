"""Dates, numbers and units as people and spreadsheets spell them.

A column is read as a whole, because one cell often settles what the others mean: 25/03/2026 shows
that 01/02/2026 is in February. If nothing settles it, nothing is guessed.
"""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal
from unicodedata import normalize

from mlassay.history.entries import in_utc

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal[".", ","]

MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4}

_CLOCK = re.compile(
    r"(?:[T ]|, ?)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?([AP]M)? ?(?:Z|UTC|GMT)?$",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.] ?(\d{1,2})[-/.] ?(\d{1,2})\.?")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.]) ?(\d{1,2})[-/.] ?(\d{4}|\d\d)")
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_WORDED_FORMS = [
    form.format(month=month, year=year)
    for form in ("%d {month} {year}", "{month} %d {year}")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]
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
    return next((unit for unit, words in _UNIT_WORDS.items() if re.fullmatch(words, word)), None)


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
    unsettled = None
    for cell in cells:
        if found := _YEAR_LAST.fullmatch(_CLOCK.sub("", cell)):
            first, second = int(found[1]), int(found[3])
            if max(first, second) > 12:
                return "dmy" if first > 12 else "mdy"
            if first != second and found[2] != ".":  # Dots are only used with the day first.
                unsettled = unsettled or cell
    if unsettled:
        raise CellError(unsettled, "may have the day or the month first: give --date-order")
    return "dmy"


def _date(cell: str, order: DateOrder) -> datetime:
    with suppress(ValueError, OverflowError):
        return in_utc(datetime.fromisoformat(cell))
    if _SERIAL.fullmatch(cell):  # A spreadsheet's count of days, from a cell without a format.
        return _SERIAL_EPOCH + timedelta(seconds=round(float(cell.replace(",", ".")) * 86400))
    try:
        day = _day(_CLOCK.sub("", cell), order).replace(tzinfo=UTC)
        if not (clock := _CLOCK.search(cell)):
            return day
        hour = int(clock[1]) % 12 + 12 * (clock[4].upper() == "PM") if clock[4] else int(clock[1])
        return day.replace(hour=hour, minute=int(clock[2]), second=int(clock[3] or 0))
    except ValueError as error:
        note = f" in the order {order}" if _YEAR_LAST.match(cell) else ""
        raise CellError(cell, f"is not a date{note}: write it as 2026-03-25") from error


def _day(text: str, order: DateOrder) -> datetime:
    if found := _YEAR_FIRST.fullmatch(text):
        return datetime(int(found[1]), int(found[2]), int(found[3]))
    if found := _YEAR_LAST.fullmatch(text):
        day, month = (found[1], found[3]) if order == "dmy" else (found[3], found[1])
        year = "%Y" if len(found[4]) == 4 else "%y"
        return datetime.strptime(f"{day} {month} {found[4]}", f"%d %m {year}")
    words = " ".join(re.findall(r"\w+", _WEEKDAY_OR_ORDINAL.sub("", text.lower())))
    for form in _WORDED_FORMS:
        with suppress(ValueError):
            return datetime.strptime(words.replace("sept ", "sep "), form)
    raise ValueError(text)


def _decimal_mark(cells: Collection[str], usual: DecimalMark | None) -> DecimalMark:
    unsettled = None
    for cell in cells:
        with_point, with_comma = _number(cell, "."), _number(cell, ",")
        if (with_point is None) != (with_comma is None):
            return "," if with_point is None else "."
        if with_point != with_comma and not (usual and usual in cell):
            unsettled = unsettled or cell
    if unsettled:
        raise CellError(unsettled, "may have decimals or thousands: give --decimal-mark")
    return usual or "."


def _number(cell: str, mark: DecimalMark) -> float | None:
    text = _GROUPING.sub("", split_unit(cell)[0])
    if _NUMBERS[mark].fullmatch(text):
        with suppress(ValueError):
            return float(text.replace("," if mark == "." else ".", "").replace(",", "."))
    return None
