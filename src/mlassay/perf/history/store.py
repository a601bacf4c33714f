"""The history on disk: text files that are added whole and never changed.

Each file is named after its content. So two writers, or two git branches, never touch one file
with different text, and adding a run again finds its file already there.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from mlassay.perf.history.entries import Header, HistoryEntry, HistoryRow
from mlassay.records import RESULTS_LIMIT, parse_stored
from mlassay.system.errors import BadFileError
from mlassay.system.files import read_text, write_atomically

_REMEDY = "restore the file from git, or delete it"


def add_entry(folder: Path, entry: HistoryEntry) -> bool:
    """Store the entry, and tell whether it was new."""
    header = entry.header
    lines = (part.model_dump_json(exclude_defaults=True) for part in (header, *entry.rows))
    text = "\n".join(lines) + "\n"
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    path = folder / f"{header.time:%Y-%m}" / f"{header.time:%dT%H%M%S}-{header.kind}-{digest}.jsonl"
    if path.exists():
        return False
    write_atomically(path, text)
    return True


def stored_files(folder: Path) -> list[Path]:
    """Return the files, oldest first. What a killed writer left has another suffix."""
    return sorted(folder.glob("[0-9]*-[0-9][0-9]/[0-9]*.jsonl"))


def read_file(path: Path) -> tuple[Header, Iterator[HistoryRow]]:
    """Rows are read as they are asked for: a history can hold millions."""
    first, *lines = read_text(path, RESULTS_LIMIT).rstrip().split("\n")
    header = parse_stored(first, Header, f"{path}:1: not a history's header", _REMEDY)
    if len(lines) != header.rows:
        raise BadFileError(f"{path}: has {len(lines):,} of its {header.rows:,} rows; {_REMEDY}")
    return header, _rows(path, lines)


def _rows(path: Path, lines: list[str]) -> Iterator[HistoryRow]:
    for number, line in enumerate(lines, 2):
        yield parse_stored(line, HistoryRow, f"{path}:{number}: not a history's row", _REMEDY)
