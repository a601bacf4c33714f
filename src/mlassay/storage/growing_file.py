"""A JSON file that gains one item at a time, and keeps them if its writer is killed.

It is an object whose last member is a list, with one item to a line. Each item is written over the
closing brackets, so adding costs the same however long the file is. A kill in the middle of that
write leaves a part of a line, which `without_torn_item` drops.
"""

import os
from contextlib import suppress
from pathlib import Path

from mlassay.storage.files import write_atomically

_CLOSING = b"]}"
_OPENING_ENDS = b'":[\n'


class GrowingFile:
    def __init__(self, path: Path, empty: str) -> None:
        """Replace the file by `empty`, which is one line of JSON that ends in an empty list."""
        opening = empty.encode().removesuffix(_CLOSING) + b"\n"
        assert opening.endswith(_OPENING_ENDS)
        self._path, self._end, self._separator = path, len(opening), ""
        self._is_file = path.is_file() or not path.exists()  # A pipe gets only the final text.
        if self._is_file:
            replace_or_remove(path, (opening + _CLOSING).decode())

    def add(self, item: str) -> None:
        """On a full disk the item is left out, and the file keeps what it had."""
        if not self._is_file:
            return
        line = f"{self._separator}{item}\n".encode()
        with suppress(OSError), self._path.open("r+b", buffering=0) as file:
            try:
                data = line + _CLOSING
                if os.pwrite(file.fileno(), data, self._end) == len(data):
                    self._end, self._separator = self._end + len(line), ","
            finally:
                os.pwrite(file.fileno(), _CLOSING, self._end)
                file.truncate(self._end + len(_CLOSING))


def replace_or_remove(path: Path, text: str) -> None:
    """If the text cannot be written, at least leave no earlier one to be taken for it."""
    try:
        write_atomically(path, text)
    except OSError:
        with suppress(OSError):
            path.resolve().unlink()
        raise


def without_torn_item(data: bytes) -> bytes:
    """Return the content of any other file as it is."""
    opening = data[: data.find(b"\n") + 1]
    if not opening.endswith(_OPENING_ENDS) or data.rstrip().endswith(b"\n" + _CLOSING):
        return data
    return data[: data.rfind(b"\n") + 1] + _CLOSING
