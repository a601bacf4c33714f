"""Reading a model list. Every error names its line."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlassay.cases.case import PRECISIONS
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError
from mlassay.metrics import ACCURACY, COSINE, Unit
from mlassay.storage.files import read_text
from mlassay.text.spreadsheets import SheetHeader, find_header, refuse_repeated_columns, rows_below

_REQUIRED = ("name", "model", "batch", "precision")
_COLUMNS = (*_REQUIRED, "dimensions", "flags", "samples", "accuracy", "float_model")
_SYNONYMS = {"batch_size": "batch", "dims": "dimensions"}
_CLOSE_TO_A_COLUMN = 0.85
# "1.000" is left out: it is a thousand in some countries.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,9})(?:[.,]00?)?")
_ITEMS = re.compile(r"(?:[^\s;,]|(?<=\d),(?=\d))+")
_LIMIT = re.compile(r"([a-z][\w-]*)(?:>=(\d*[.,]?\d+)(%|db)?)?")
_HIGHEST = {Unit.PERCENT: 100, Unit.SIMILARITY: 1, Unit.DECIBELS: 100}


@dataclass(frozen=True)
class ListedModel:
    """One row. Paths are as the user wrote them."""

    line: int
    name: str
    model: str
    batch: int
    precision: str
    dimensions: Mapping[str, int]
    flags: tuple[str, ...]
    samples: str
    accuracy: Mapping[str, float | None]
    """By the name of each metric to report, the least value that passes, if there is one."""
    float_model: str


def read_rows(path: Path) -> list[ListedModel]:
    text = read_text(path)
    header = find_header(path, text, _is_header, "name, model, batch and precision")
    header = header._replace(names=list(map(_column, header.names)))
    _check_columns(path, header)
    rows: dict[str, ListedModel] = {}
    for line, cells in rows_below(path, text, header, header.names.index("model")):
        by_column = dict.fromkeys(_COLUMNS, "") | dict(zip(header.names, cells, strict=False))
        if not any(by_column[column] for column in _COLUMNS):
            continue  # Only a note.
        try:
            row = _row(line, by_column)
        except ValueError as error:
            raise BadFileError(f"{path}:{line}: {error}") from error
        if (first := rows.setdefault(row.name, row)) is not row:
            raise BadFileError(
                f"{path}:{line}: line {first.line} has the name '{row.name}' too; "
                "results go by name, so give each row its own"
            )
    if not rows:
        raise BadFileError(f"{path}: has no rows below its header")
    return list(rows.values())


def _column(name: str) -> str:
    name = re.sub(r"[\s_-]+", "_", name)
    return _SYNONYMS.get(name, name)


def _is_header(names: list[str]) -> bool:
    """One column may be missing, so that the message can name it."""
    return len({*map(_column, names)} & {*_REQUIRED}) >= len(_REQUIRED) - 1


def _check_columns(path: Path, header: SheetHeader) -> None:
    """Other columns are the user's own notes, unless one looks like a typo."""
    refuse_repeated_columns(path, header, _COLUMNS)
    absent = [column for column in _COLUMNS if column not in header.names]
    for name in header.names:
        if name not in _COLUMNS and (hint := did_you_mean(name, absent, _CLOSE_TO_A_COLUMN)):
            raise BadFileError(f"{path}:{header.line}: unknown column '{name}'{hint}")
    for column in _REQUIRED:
        if column in absent:
            raise BadFileError(f"{path}:{header.line}: the header lacks the column '{column}'")


def _row(line: int, cells: Mapping[str, str]) -> ListedModel:
    for column in _REQUIRED:
        if not cells[column]:
            raise ValueError(f"the row has no {column}")
    for column in _COLUMNS:
        if found := re.search(r"[\x00-\x1f\x7f]", cells[column]):
            raise ValueError(f"'{column}' holds the control character {found[0]!r}")
    if re.search(r"[/\\\[\]]|::|^\.+$", cells["name"]):
        raise ValueError(f"the name '{cells['name']}' may hold no slash, bracket or '::'")
    for column in ("accuracy", "float_model"):
        if cells[column] and not cells["samples"]:
            raise ValueError(f"'{column}' needs 'samples'")
    return ListedModel(
        line,
        cells["name"],
        cells["model"],
        _size(cells["batch"], "the batch"),
        _precision(cells["precision"]),
        _dimensions(cells["dimensions"]),
        _flags(cells["flags"]),
        cells["samples"],
        _accuracy(cells["accuracy"]) if cells["samples"] else {},
        cells["float_model"],
    )


def _size(text: str, what: str) -> int:
    if not (found := _WHOLE_NUMBER.fullmatch(text)) or not int(found[1]):
        raise ValueError(f"{what} is '{text[:60]}'; write a whole number above zero, as in 1024")
    return int(found[1])


def _precision(text: str) -> str:
    name = re.sub(r"[\W_]+", "-", text.lower())
    name = re.sub(r"\b(f|float)(?=\d)", "fp", name).replace("bfloat", "bf")
    if name not in PRECISIONS:
        raise ValueError(f"the precision '{text[:60]}' is none of {', '.join(PRECISIONS)}")
    return name


def _dimensions(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in _ITEMS.findall(re.sub(r"\s*=\s*", "=", text)):
        name, _, size = item.rpartition("=")
        if not name or name in sizes:
            raise ValueError(f"'{item[:60]}': give each dimension once, as in sequence=128")
        sizes[name] = _size(size, f"the dimension '{name}'")
    return sizes


def _flags(text: str) -> tuple[str, ...]:
    # A spreadsheet makes a dash of two hyphens, and takes a leading one for a formula's.
    text = re.sub(r"(?<!\S)[\u2013\u2014]", "--", re.sub(r"^['=](?=-[^']*$)", "", text))
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise ValueError(f"the flags cannot be split into words: {error}") from error


def _accuracy(text: str) -> dict[str, float | None]:
    metrics = {metric.label.replace("-", ""): metric for metric in ACCURACY}
    text = re.sub(r"\s*(>=|\u2265)\s*", ">=", re.sub(r"\s+(?=%|db\b)", "", text.lower()))
    limits: dict[str, float | None] = {}
    for item in _ITEMS.findall(text):
        found = _LIMIT.fullmatch(item)
        if not found or not (metric := metrics.get(re.sub("[-_]", "", found[1]))):
            known = ", ".join(metric.label for metric in ACCURACY)
            raise ValueError(f"'{item[:60]}' is none of {known}, or a limit such as top-1>=98%")
        if metric.name in limits:
            raise ValueError(f"'accuracy' names {metric.label} twice")
        limits[metric.name] = None
        if found[2]:
            limits[metric.name] = least = float(found[2].replace(",", "."))
            if (found[3] == "%") != (metric.unit is Unit.PERCENT) or least > _HIGHEST[metric.unit]:
                raise ValueError(f"write '{item}' as in top-1>=98%, cosine>=0.99 or psnr>=40")
    return {COSINE.name: None} | limits
