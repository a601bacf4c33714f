"""The history on disk: text files that are added whole and never changed.

Each file is named after its content. So two writers, or two git branches, never touch one file
with different text, and adding a run again finds its file already there.
"""

from collections.abc import Iterator
from pathlib import Path

from mlassay.errors import BadFileError
from mlassay.history.entries import Header, HistoryEntry, HistoryRow, KernelList, digest_of
from mlassay.kernels import Kernel
from mlassay.records import RESULTS_LIMIT, parse_stored, read_stored
from mlassay.storage.files import read_text, write_atomically

_REMEDY = "restore the file from git, or delete it"


def add_entry(folder: Path, entry: HistoryEntry) -> bool:
    """Store the entry, and tell whether it was new."""
    header = entry.header
    lines = (part.model_dump_json(exclude_defaults=True) for part in (header, *entry.rows))
    text = "\n".join(lines) + "\n"
    digest = digest_of(text)
    path = folder / f"{header.time:%Y-%m}" / f"{header.time:%dT%H%M%S}-{header.kind}-{digest}.jsonl"
    if path.exists():
        return False
    for name, kernels in entry.kernel_lists.items():  # First, so that no row names a missing one.
        if not _kernels_path(folder, name).exists():
            write_atomically(_kernels_path(folder, name), kernels)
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


def read_kernels(folder: Path, digest: str) -> list[Kernel]:
    """Return no kernels if their file has been deleted, which is a way to save room."""
    if not (path := _kernels_path(folder, digest)).exists():
        return []
    return read_stored(path, KernelList, "a history's list of kernels", _REMEDY).kernels


def _kernels_path(folder: Path, digest: str) -> Path:
    return folder / "kernels" / f"{digest}.json"


def _rows(path: Path, lines: list[str]) -> Iterator[HistoryRow]:
    for number, line in enumerate(lines, 2):
        yield parse_stored(line, HistoryRow, f"{path}:{number}: not a history's row", _REMEDY)
