"""A second level of the cache, at an fsspec URL, through which runners share compiled modules.

It only ever saves time: when it cannot be reached, or holds a damaged entry, the work is done here.
"""

import io
import uuid
import zipfile
from pathlib import Path

from mlassay.errors import UnfitError

REMOTE_CACHE_VARIABLE = "MLASSAY_REMOTE_CACHE"


class RemoteCache:
    def __init__(self, url: str) -> None:
        import fsspec

        try:
            self._files, root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UnfitError(f"cannot use the remote cache {url}: {error}") from error
        self._root = root.rstrip("/")
        self.problem: str | None = None
        """Set at the first failure, after which it is left alone: each try may take long."""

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
