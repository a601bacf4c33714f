"""CSV as spreadsheets save it: with any usual delimiter, and with title rows above the header."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mlassay.errors import BadFileError

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50


class SheetHeader(NamedTuple):
    delimiter: str
    line: int
    names: list[str]
    """As `column_name` spells them."""


class SheetRow(NamedTuple):
    line: int
    cells: list[str]
    """One for each column, and an empty one past the last."""


def column_name(cell: str) -> str:
    return re.sub(r"^\W+|\W+$", "", cell).lower()


def find_header(
    path: Path, text: str, is_header: Callable[[list[str]], bool], columns: str
) -> SheetHeader:
    """The delimiter is the one that splits some line into names that `is_header` accepts."""
    for number, line in enumerate(islice(io.StringIO(text, newline=""), _LINES_BEFORE_HEADER), 1):
        for delimiter in _DELIMITERS:
            if not is_header(list(map(column_name, line.split(delimiter)))):
                continue
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if is_header(names := list(map(column_name, fields))):
                return SheetHeader(delimiter, number, names)
    raise BadFileError(
        f"{path}: none of its first {_LINES_BEFORE_HEADER} lines is a header with the columns "
        f"{columns}; it starts with {text.lstrip()[:60].splitlines()[:1] or 'nothing'}"
    )


def refuse_repeated_columns(path: Path, header: SheetHeader, used: Iterable[str]) -> None:
    for name in used:
        if header.names.count(name) > 1:
            raise BadFileError(f"{path}:{header.line}: has two columns named '{name}'")


def rows_below(path: Path, text: str, header: SheetHeader, needed: int) -> Iterator[SheetRow]:
    """Leave out empty rows, comments, and the header where joined sheets repeat it.

    `needed` is a column that a row of data fills, and that a comment does not.
    """
    width, ended = len(header.names), header.line
    lines = islice(io.StringIO(text, newline=""), header.line, None)
    last = ["\n", header.delimiter * width]  # An empty row, which a quote left open takes in.
    reader = csv.reader(chain(lines, last), delimiter=header.delimiter, skipinitialspace=True)
    try:
        for fields in reader:
            line, ended = ended + 1, header.line + reader.line_num
            cells = [" ".join(field.split()) for field in fields] + [""] * (width + 1)
            if not any(cells) or (cells[0].startswith("#") and not cells[needed]):
                continue
            if any(cells[width:]):
                raise BadFileError(
                    f"{path}:{line}: has more cells than the header; "
                    f"put quotes round any that holds '{header.delimiter}'"
                )
            taken_in = [part for field in fields for part in field.splitlines()[1:]]
            holds_a_row = any(part.count(header.delimiter) >= width - 1 for part in taken_in)
            if ended > line and (holds_a_row or not cells[needed]):
                raise BadFileError(f"{path}:{line}: a quote opens here and takes in later lines")
            repeats = [column_name(cells[i]) == name for i, name in enumerate(header.names) if name]
            if column_name(cells[needed]) != header.names[needed] or sum(repeats) < 2:
                yield SheetRow(line, cells[: width + 1])
    except csv.Error as error:
        raise BadFileError(f"{path}:{ended + 1}: not valid CSV: {error}") from error
