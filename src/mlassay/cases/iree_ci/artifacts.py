"""The files that these tests name by URL, and the copies that their old harnesses have fetched."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, RootModel

from mlassay.cases.case import Remote
from mlassay.cases.suite import Suite
from mlassay.config.reading import read_document
from mlassay.storage.cache import digest_of
from mlassay.storage.download import file_name_of


def _names_a_file(url: str) -> str:
    if not url.startswith(("http://", "https://", "hf://")) or not file_name_of(url):
        raise ValueError("must be the http://, https:// or hf:// address of a file")
    return url


Url = Annotated[str, AfterValidator(_names_a_file)]


@dataclass
class RemoteFiles:
    """Gathers a case's `remote_files`. Its old harness failed without one, so none is optional."""

    copies: Mapping[str, Path] = field(default_factory=dict)
    """By URL, where the old harness has put the file."""
    by_name: dict[str, Remote] = field(default_factory=dict)

    def add(self, url: str, stem: str | None = None, copy: Path | None = None) -> str:
        """Return the name by which the case locates the file. Many URLs end in the same one."""
        name = (stem or digest_of(url)[:8]) + Path(file_name_of(url)).suffix
        copy = copy or self.copies.get(url)
        self.by_name[name] = Remote(url, optional=False, copy=copy if has_content(copy) else None)
        return name


def has_content(path: Path | None) -> bool:
    """The old harnesses make a file before they fill it."""
    return path is not None and path.is_file() and path.stat().st_size > 0


def artifact_directory(suite: Suite) -> Path:
    return suite.directories.artifacts or Path.cwd() / "artifacts"


def by_manifest(suite: Suite) -> RemoteFiles:
    """`torch_models` and `torch_ops` keep downloads under random names, which a manifest lists."""
    manifest = artifact_directory(suite) / "azure" / "manifest.json"
    names = read_document(manifest, _Manifest).root if has_content(manifest) else {}
    return RemoteFiles({url: manifest.parent / name for url, name in names.items()})


def random_weights_copy(suite: Suite, module: str, seed: int, source: Path) -> Path | None:
    """Return the archive that `torch_models` made, if it made it from this very source."""
    archive = artifact_directory(suite) / "random_irpa" / module / f"param_{seed}.irpa"
    stamp = archive.with_name(f"{archive.name}.md5")
    if not (has_content(archive) and has_content(stamp)):
        return None
    with source.open("rb") as file:
        checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return archive if stamp.read_bytes() == checksum.digest() else None


class _Manifest(RootModel[dict[str, str]]):
    pass
