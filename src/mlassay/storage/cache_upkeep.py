"""Measuring and pruning the cache, safely beside running jobs."""

import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlassay.errors import UnfitError
from mlassay.storage.cache import MANIFEST, Cache
from mlassay.storage.file_locks import is_held, locked

_BOOKKEEPING = ("digests", "users", "trash")


@dataclass(frozen=True)
class Item:
    """An entry, what is left of an unfinished one, or a run's scratch folder."""

    kind: str
    folder: Path
    size: int
    last_used: float


def inventory(cache: Cache) -> list[Item]:
    """Return the items, least recently used first."""
    items = []
    for folder in cache.root.glob("*/*"):
        with suppress(FileNotFoundError):  # A running job has just renamed or removed it.
            if folder.parent.name not in _BOOKKEEPING and folder.is_dir():
                size = sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
                items.append(Item(folder.parent.name, folder, size, _last_used(folder)))
    return sorted(items, key=lambda item: item.last_used)


def prune(cache: Cache, max_size: int) -> list[Item]:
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
