"""A content-addressed store of folders, shared by workers and by separate jobs.

An entry is built once under a lock, appears by one rename, and is checked on every use.
"""

import atexit
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlassay.storage.file_locks import locked
from mlassay.storage.files import MIB, write_atomically
from mlassay.storage.remote_cache import RemoteCache

MANIFEST = ".manifest.json"
_LAYOUT = "v1"
_ALWAYS_HASHED = 32 * MIB
_announced: dict[Path, ExitStack] = {}


def default_cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MLASSAY_CACHE") or home / "mlassay").expanduser().absolute()


def digest_of(value: Any) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    reused: bool
    digests: dict[str, str]
    """Of each file, by its path in the folder."""


class Cache:
    def __init__(self, root: Path, remote: RemoteCache | None = None) -> None:
        self.root = root.absolute() / _LAYOUT
        self.remote = remote
        self.prune_lock = self.root / "prune.lock"

    def entry(
        self,
        kind: str,
        key: Any,
        build: Callable[[Path], object],
        *,
        resume: bool = False,
        share: bool = False,
    ) -> CacheEntry:
        """Return the entry for `key`, calling `build` to fill a folder if it is absent or damaged.

        If `build` raises, nothing is stored. With `resume`, the next try finds what it had written.
        With `share`, the remote cache is asked first and told afterwards.
        """
        self.announce_use()
        name = f"{kind}/{digest_of(key)[:32]}"
        folder = self.root / name
        if (digests := self._verify(folder)) is not None:
            return CacheEntry(folder, True, digests)
        folder.parent.mkdir(parents=True, exist_ok=True)
        remote = self.remote if share else None
        with locked(folder.with_suffix(".lock")):
            digests = self._verify(folder)
            if digests is None and remote:
                digests = self._fetch(remote, f"{_LAYOUT}/{name}", folder)
            if digests is not None:
                return CacheEntry(folder, True, digests)
            digests = self._build(folder, build, resume)
            if remote:
                remote.store(f"{_LAYOUT}/{name}", folder)
            return CacheEntry(folder, False, digests)

    def announce_use(self) -> None:
        """Tell pruning, for as long as this process lives, to spare what is used from now on."""
        if self.root not in _announced:
            (self.root / "users").mkdir(parents=True, exist_ok=True)
            mark = self.root / "users" / uuid.uuid4().hex
            with locked(self.prune_lock, shared=True):
                _announced[self.root] = held = ExitStack()
                held.enter_context(locked(mark))
            atexit.register(mark.unlink, missing_ok=True)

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
            with locked(self.prune_lock, shared=True):
                os.utime(folder / MANIFEST)  # Marks the entry as in use.
            digests: dict[str, str] = json.loads((folder / MANIFEST).read_bytes())["files"]
            intact = all(self.file_digest(folder / name) == digests[name] for name in digests)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return digests if intact else None

    def _fetch(self, remote: RemoteCache, name: str, folder: Path) -> dict[str, str] | None:
        with _draft_of(folder, resume=False) as draft:
            digests = self._verify(draft) if remote.fetch(name, draft) else None
            if digests is not None:
                draft.rename(folder)
        return digests

    def _build(self, folder: Path, build: Callable[[Path], object], resume: bool) -> dict[str, str]:
        with _draft_of(folder, resume=resume) as draft:
            build(draft)
            files = (path for path in draft.rglob("*") if path.is_file() and path.name != MANIFEST)
            digests = {str(path.relative_to(draft)): self.file_digest(path) for path in files}
            (draft / MANIFEST).write_text(json.dumps({"files": digests}))
            draft.rename(folder)
        return digests


@contextmanager
def _draft_of(folder: Path, *, resume: bool) -> Iterator[Path]:
    """Clear the entry's place, and yield the folder in which to make it."""
    draft = folder.with_suffix(".draft")
    shutil.rmtree(folder, ignore_errors=True)
    if not resume:
        shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(exist_ok=True)
    draft.touch()  # Marks what an earlier try left as in use again.
    try:
        yield draft
    finally:
        if not resume:
            shutil.rmtree(draft, ignore_errors=True)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
