"""Finding the files that a case names, in its folder or by download."""

import os
from dataclasses import dataclass
from pathlib import Path

from mlassay.spec.case import Case
from mlassay.spec.documents import did_you_mean
from mlassay.system.cache import Cache
from mlassay.system.download import Report, download
from mlassay.system.errors import BadFileError, OptionalFileError

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class FileFinder:
    case: Case
    cache: Cache
    report: Report = lambda _activity: None

    def locate(self, name: str) -> Path:
        """Return the file with its real content. Only what a test asks for is downloaded."""
        path = Path(os.path.normpath(self.case.folder / name))
        present = path.is_file()
        remote = self.case.remote_files.get(os.path.normpath(name))
        if present and not is_lfs_pointer(path):
            if remote and remote.sha256 and self.cache.file_digest(path) != remote.sha256:
                raise BadFileError(f"{path} does not have the checksum that the case pins")
            return path
        if remote:
            return download(remote.url, remote.sha256, self.cache, self.report)
        if present:
            raise OptionalFileError(f"{path} is a Git LFS pointer; run 'git lfs pull'")
        neighbours = [file.name for file in path.parent.glob("*")]
        raise BadFileError(f"{path} is missing{did_you_mean(path.name, neighbours)}")


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
