"""Finding a component's safetensors files in a diffusers folder or on the Hugging Face hub."""

import re
from pathlib import Path

from mlassay.errors import BadFileError, OptionalFileError
from mlassay.storage.download import hub_download, hub_listing

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def checkpoint_file(checkpoint: str, name: str, revision: str | None, base: Path) -> Path:
    """Return one file of a checkpoint. Only a repository has a revision; a folder is in `base`."""
    if revision is not None:
        return hub_download(checkpoint, name, revision)
    path = base / Path(checkpoint).expanduser() / name
    if not path.is_file():
        raise OptionalFileError(f"{path} is absent")
    return path


def find_component(checkpoint: str, component: str) -> tuple[list[str], str | None]:
    """Return the names of a component's weight files and, for a repository, its commit.

    `checkpoint` is a whole pipeline or that component alone, as a folder or as
    OWNER/REPOSITORY[@REVISION]. The fp16 variant is preferred: it is half the download.
    """
    folder = Path(checkpoint).expanduser()
    repository, _, wanted = checkpoint.partition("@")
    if folder.is_dir():
        found = [*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")]
        names, revision = [path.relative_to(folder).as_posix() for path in found], None
    elif _REPOSITORY.fullmatch(repository):
        names, revision = hub_listing(repository, wanted or None)
    else:
        raise BadFileError(f"{checkpoint} is neither a folder nor a repository's name")
    shard = r"(-\d+-of-\d+)?"
    for prefix in (f"{component}/", ""):
        for variant in (r"\.fp16", ""):
            stem = f"{prefix}(diffusion_pytorch_)?model"
            pattern = rf"{stem}({variant}{shard}|{shard}{variant})\.safetensors"
            if matching := sorted(name for name in names if re.fullmatch(pattern, name)):
                return matching, revision
    raise BadFileError(f"{checkpoint} holds no safetensors file for '{component}'")
