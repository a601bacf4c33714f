"""A content-addressed store of folders, shared by workers and by separate jobs.

`Cache.entry` finds or builds an entry, `RemoteCache` shares entries between machines, and `prune`
removes the least recently used, safely beside running jobs.
"""

import atexit
import hashlib
import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mlassay.errors import UnfitError
from mlassay.storage.files import MIB, is_held, locked, write_atomically
from mlassay.storage.redaction import hide_address

REMOTE_CACHE_VARIABLE = "MLASSAY_REMOTE_CACHE"
MANIFEST = ".manifest.json"
_PACKAGE = Path(__file__).parents[1]
_LAYOUT = "v1"
_ALWAYS_HASHED = 32 * MIB
_announced: dict[Path, tuple[Path, ExitStack]] = {}
"""By each cache's root, this process's mark in it, and the lock on that mark."""
_BOOKKEEPING = ("digests", "users", "trash")


class RemoteCache:
    """A second level of the cache, at an fsspec URL, through which runners share programs.

    It only saves time: when it cannot be reached, or holds a damaged entry, the work is done here.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        hide_address(url)
        self.problem: str | None = None
        """Set at the first failure, after which it is left alone: each try may take long."""
        root = ""
        try:
            self._files, root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UnfitError(f"cannot use the remote cache {url}: {error}") from error
        except Exception as error:  # Some drivers connect at once, each with errors of its own.
            self.problem = f"the remote cache cannot be reached: {error!r}"
        self._root = root.rstrip("/")

    def fetch(self, name: str, folder: Path) -> bool:
        if self.problem:
            return False
        try:
            packed = io.BytesIO(self._files.cat_file(f"{self._root}/{name}.zip"))
            with zipfile.ZipFile(packed) as archive:
                archive.extractall(folder)
        except (FileNotFoundError, zipfile.BadZipFile):
            return False
        except Exception as error:  # Each file system has errors of its own.
            self.problem = f"the remote cache cannot be read: {error!r}"
        return not self.problem

    def store(self, name: str, folder: Path) -> None:
        if self.problem:
            return
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for path in sorted(folder.rglob("*")):
                archive.write(path, path.relative_to(folder))
        target = f"{self._root}/{name}.zip"
        try:
            self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(draft := f"{target}.{uuid.uuid4().hex}", packed.getvalue())
            self._files.mv(draft, target)
        except Exception as error:
            self.problem = f"the remote cache cannot be written: {error!r}"


def default_cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MLASSAY_CACHE") or home / "mlassay").expanduser().absolute()


def digest_of(value: Any) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def code_digest(*packages: str) -> str:
    """Hash some of mlassay's packages, so that a change to them does not find what they made."""
    sources = []
    for name in packages:
        sources += [path.read_text() for path in sorted((_PACKAGE / name).rglob("*.py"))]
    return digest_of(sources)


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    reused: bool
    digests: dict[str, str]
    """Of each file, by its path in the folder."""


class Cache:
    """The local cache. Each entry is a folder, KIND/DIGEST, with a manifest of its files' hashes.

    An entry is built once, under a lock, in a draft folder, and appears by one rename. Every use
    checks the hashes and touches the manifest, whose time tells `prune` when it was last used.
    """

    def __init__(self, folder: Path, remote: RemoteCache | None = None) -> None:
        self.folder = folder.absolute()
        """What --cache-dir names."""
        self.root = self.folder / _LAYOUT
        self.remote = remote
        self.prune_lock = self.root / "prune.lock"
        self.revalidated: dict[str, str] = {}
        """By address, the version of a file that its server has given this run."""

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
        name = _entry_name(kind, key)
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

    def has(self, kind: str, key: Any) -> bool:
        return self._verify(self.place_of(kind, key)) is not None

    def place_of(self, kind: str, key: Any) -> Path:
        """Return the entry's folder, whether or not it has been built."""
        return self.root / _entry_name(kind, key)

    def announce_use(self) -> Path:
        """Tell pruning, for as long as this process lives, to spare what is used from now on.

        Return the file that says so. If that is gone later, the cache was wiped meanwhile.
        """
        if self.root not in _announced or not _announced[self.root][0].exists():
            (self.root / "users").mkdir(parents=True, exist_ok=True)
            mark = self.root / "users" / uuid.uuid4().hex
            with locked(self.prune_lock, shared=True):
                held = ExitStack()
                held.enter_context(locked(mark))
                _announced[self.root] = mark, held
            atexit.register(mark.unlink, missing_ok=True)
        return _announced[self.root][0]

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


def _entry_name(kind: str, key: Any) -> str:
    return f"{kind}/{digest_of(key)[:32]}"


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


@dataclass(frozen=True)
class CacheItem:
    """An entry, what is left of an unfinished one, or a run's scratch folder."""

    kind: str
    folder: Path
    size: int
    last_used: float


def inventory(cache: Cache) -> list[CacheItem]:
    """Return the items, least recently used first."""
    items = []
    for folder in cache.root.glob("*/*"):
        with suppress(FileNotFoundError):  # A running job has just renamed or removed it.
            if folder.parent.name not in _BOOKKEEPING and folder.is_dir():
                size = sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
                items.append(CacheItem(folder.parent.name, folder, size, _last_used(folder)))
    return sorted(items, key=lambda item: item.last_used)


def prune(cache: Cache, max_size: int) -> list[CacheItem]:
    """Remove items until the rest fit, sparing all that a running job may be using."""
    items = inventory(cache)
    excess, removed = sum(item.size for item in items) - max_size, []
    trash = cache.root / "trash"
    for item in items:
        if excess > 0 and _move_if_idle(cache, item.folder, trash):
            excess -= item.size
            removed.append(item)
    _empty(trash)
    return removed


def _empty(trash: Path) -> None:
    shutil.rmtree(trash, ignore_errors=True)  # Another prune may be removing the same files.
    try:
        shutil.rmtree(trash)
    except PermissionError as error:
        raise UnfitError(f"cannot remove all of {trash}: some files are another user's") from error
    except OSError:
        pass


def _move_if_idle(cache: Cache, folder: Path, trash: Path) -> bool:
    trash.mkdir(exist_ok=True)
    # No job can mark an entry as used between this look at its time and its removal.
    with locked(cache.prune_lock), suppress(FileNotFoundError):
        if _last_used(folder) < _earliest_running_job(cache):
            folder.rename(trash / uuid.uuid4().hex)
            return True
    return False


def _last_used(folder: Path) -> float:
    manifest = folder / MANIFEST
    return (manifest if manifest.exists() else folder).stat().st_mtime


def _earliest_running_job(cache: Cache) -> float:
    starts = [float("inf")]
    for mark in (cache.root / "users").glob("*"):
        if is_held(mark):
            starts.append(mark.stat().st_mtime)
        else:
            mark.unlink()
    return min(starts)
