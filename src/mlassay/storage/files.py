"""Reading files within a size limit, writing them so that a kill loses nothing, and locks."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlassay.errors import BadFileError, UnfitError

MIB = 1 << 20
TEXT_LIMIT = 16 * MIB
_CLOSING = b"]}"
_OPENING_ENDS = b'":[\n'


def read_bytes(path: Path, limit: int = TEXT_LIMIT) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise BadFileError(f"{path}: larger than the limit of {limit // MIB} MiB")
        return path.read_bytes()
    except OSError as error:
        raise BadFileError(f"{path}: {error.strerror}") from error


def read_text(path: Path, limit: int = TEXT_LIMIT) -> str:
    """Return the file's text without its byte-order mark. Line ends stay as they are."""
    return decode_text(read_bytes(path, limit), path)


def decode_text(data: bytes, path: Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFileError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from error


def portable(path: Path) -> str:
    """Return a relative path if possible, so that results from CI also work in a checkout."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def printable(name: object) -> str:
    """Spell the bytes of a file's name that are not UTF-8 as escapes, as in `caf\\xe9`."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_utf8(name: object) -> bool:
    """Records are JSON, so a name that is not UTF-8 cannot be stored."""
    return printable(name) == str(name)


def require_utf8(path: Path) -> None:
    if not is_utf8(path):
        raise BadFileError(f"{printable(path)}: the name is not UTF-8; rename it")


def write_atomically(path: Path, text: str | bytes) -> None:
    """Write the file so that a reader, or a kill, finds either the old text or the new."""
    content = text if isinstance(text, bytes) else text.encode()
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe cannot be replaced.
        path.write_bytes(content)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Find out now, and not after an hour of tests, that a file cannot be written."""
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if path.is_dir() or (nearest != path and not nearest.is_dir()):
        raise UnfitError(f"cannot write the file {path}: {nearest} is in the way")
    if not os.access(nearest, os.W_OK):
        raise UnfitError(f"cannot write the file {path}: permission denied")


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold a lock on the file. The kernel frees it if this process dies.

    Without `wait`, raise BlockingIOError if another process holds it.
    """
    descriptor = _open_for_lock(path)
    try:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        with locked(path, wait=False):
            return False
    except BlockingIOError:
        return True


def _open_for_lock(path: Path) -> int:
    # In a sticky folder, Linux refuses O_CREAT on another user's file, though it may be read.
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDONLY)
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o644)
        return descriptor
    return os.open(path, os.O_RDONLY)


class GrowingFile:
    """A JSON file that gains one item at a time, and keeps them if its writer is killed.

    It is an object whose last member is a list, with one item to a line. Each item is written over
    the closing brackets, so adding costs the same however long the file is. A kill in the middle of
    that write leaves a part of a line, which `without_torn_item` drops.
    """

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
    """Drop the half-written last item of a `GrowingFile`. Other content is left as it is."""
    opening = data[: data.find(b"\n") + 1]
    if not opening.endswith(_OPENING_ENDS) or data.rstrip().endswith(b"\n" + _CLOSING):
        return data
    return data[: data.rfind(b"\n") + 1] + _CLOSING
