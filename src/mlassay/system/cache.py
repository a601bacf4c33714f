"""A content-addressed store of folders, shared by workers and by separate jobs.

An entry is built once under a lock, appears by one rename, and is checked on every use.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from mlassay.system.files import MIB, write_atomically

MANIFEST = ".manifest.json"
_LAYOUT = "v1"
_ALWAYS_HASHED = 32 * MIB


def default_cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MLASSAY_CACHE") or home / "mlassay").expanduser().absolute()


def digest_of(value: Any) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    folder: Path
    reused: bool
    digests: dict[str, str]
    """Of each file, by its path in the folder."""


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute() / _LAYOUT

    def entry(
        self, kind: str, key: Any, build: Callable[[Path], object], *, resume: bool = False
    ) -> Entry:
        """Return the entry for `key`, calling `build` to fill a folder if it is absent or damaged.

        If `build` raises, nothing is stored. With `resume`, the next try finds what it had written.
        """
        folder = self.root / kind / digest_of(key)[:32]
        if (digests := self._verify(folder)) is not None:
            return Entry(folder, True, digests)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (digests := self._verify(folder)) is not None:
                return Entry(folder, True, digests)
            return Entry(folder, False, self._build(folder, build, resume))

    def file_digest(self, path: Path) -> str:
        """Return the file's SHA-256. A large file is hashed again only once it has been written."""
        status = path.stat()
        if status.st_size <= _ALWAYS_HASHED:
            return _sha256(path)
        # Unlike mtime, ctime cannot be set back; unlike the path, the inode survives a rename.
        identity = [status.st_dev, status.st_ino, status.st_size]
        note = self.root / "digests" / digest_of([identity, status.st_ctime_ns])[:32]
        if note.exists() and len(digest := note.read_text()) == 64:
            return digest
        write_atomically(note, digest := _sha256(path))
        return digest

    def _verify(self, folder: Path) -> dict[str, str] | None:
        try:
            digests: dict[str, str] = json.loads((folder / MANIFEST).read_bytes())["files"]
            intact = all(self.file_digest(folder / name) == digests[name] for name in digests)
            os.utime(folder / MANIFEST)  # Marks the entry as recently used.
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return digests if intact else None

    def _build(self, folder: Path, build: Callable[[Path], object], resume: bool) -> dict[str, str]:
        draft = folder.with_suffix(".draft")
        shutil.rmtree(folder, ignore_errors=True)
        if not resume:
            shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(exist_ok=True)
        try:
            build(draft)
            files = (path for path in draft.rglob("*") if path.is_file() and path.name != MANIFEST)
            digests = {str(path.relative_to(draft)): self.file_digest(path) for path in files}
            (draft / MANIFEST).write_text(json.dumps({"files": digests}))
            draft.rename(folder)
        finally:
            if not resume:
                shutil.rmtree(draft, ignore_errors=True)
        return digests


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
