"""Reading users' text files within a size limit, and replacing files without ever losing one."""

import os
import shutil
from pathlib import Path

from mlassay.errors import BadFileError, UnfitError

MIB = 1 << 20
TEXT_LIMIT = 16 * MIB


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
    """Relative where it can be, so that results from CI lead to the same file in a checkout."""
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


def write_atomically(path: Path, text: str) -> None:
    """Write the file so that a reader, or a kill, finds either the old text or the new."""
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe cannot be replaced.
        path.write_bytes(text.encode())
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(text.encode())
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
