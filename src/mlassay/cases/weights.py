"""A case's weights, seeded or from a checkpoint, as one safetensors file in the cache.

A checkpoint is a diffusers folder, or a repository on the Hugging Face hub.
"""

import hashlib
import json
import os
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import ParameterManifest, TensorEntry, WeightsSource, seeded_values
from mlassay.errors import BadFileError, OptionalFileError, UnfitError
from mlassay.numerics.element_types import DTYPES, Tensor, byte_count, is_integer
from mlassay.numerics.tensor_files import read_raw
from mlassay.storage.cache import Cache
from mlassay.storage.download import hub_download, hub_listing
from mlassay.storage.files import MIB

WEIGHTS_FILE = "weights.safetensors"
_KIND = "weights"
_ALIGNMENT = 64
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")

Weight = TypeVar("Weight", bound=TensorEntry)


def cached_weights(recipe: object, build: Callable[[Path], None], files: FileFinder) -> Path:
    """`recipe` holds all that decides the values."""
    if not files.makes_weights:
        return files.cache.place_of(_KIND, recipe) / WEIGHTS_FILE
    return files.cache.entry(_KIND, recipe, build).folder / WEIGHTS_FILE


def recipe_of(path: Path, cache: Cache) -> str | None:
    """Return a digest of how the cache makes this file of weights. None for any other file."""
    return path.parent.name if path.parent.parent == cache.root / _KIND else None


def seeded_weights(manifest: ParameterManifest, origin: Path, files: FileFinder) -> Path:
    def build(folder: Path) -> None:
        checksum = write_weights(
            folder, manifest.parameters, lambda p: seeded_values(p, manifest.seed), files
        )
        if checksum != manifest.sha256:
            raise BadFileError(
                f"{origin}: the seeded weights have the checksum {checksum}, not {manifest.sha256}"
                "; the references were made from other weights. 'mlassay export' remakes both."
            )

    return cached_weights(manifest.model_dump(), build, files)


def real_weights(manifest: ParameterManifest, source: WeightsSource, files: FileFinder) -> Path:
    """Return a user's archive as it is, or a checkpoint's tensors in the manifest's types."""
    if source.archive is not None:
        return _pinned(_archive(source.archive, files), next(iter(source.files.values())), files)

    def build(folder: Path) -> None:
        with ExitStack() as opened:
            write_weights(folder, manifest.parameters, checkpoint_reader(paths, opened), files)

    checkpoint, base = str(source.checkpoint), files.case.folder
    files.report(f"fetching {checkpoint}")
    paths = [
        _pinned(checkpoint_file(checkpoint, name, source.revision, base), sha256, files)
        for name, sha256 in source.files.items()
    ]
    key = [manifest.model_dump(), sorted(source.files.values())]
    return cached_weights(key, build, files)


def converted_weights(path: Path, dtype: str, files: FileFinder) -> Path:
    """Return a copy of a safetensors file whose floats are of this type."""

    def build(folder: Path) -> None:
        from safetensors import safe_open

        with ExitStack() as opened:
            file = opened.enter_context(safe_open(path, "numpy"))  # type: ignore[no-untyped-call,unused-ignore]
            entries = []
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                held = part.get_dtype().lower().replace("u", "ui").replace("bool", "i1")
                wanted = held if is_integer(DTYPES[held]) else dtype
                entries.append(TensorEntry(name=name, shape=part.get_shape(), dtype=wanted))
            # Widest elements first: the file allows no padding, and each tensor must be aligned.
            entries.sort(key=lambda entry: -DTYPES[entry.dtype].itemsize)
            write_weights(folder, entries, checkpoint_reader([path], opened), files)

    key = ["converted", files.cache.file_digest(path), dtype]
    return cached_weights(key, build, files)


def _archive(name: str, files: FileFinder) -> Path:
    path = files.case.folder / Path(name).expanduser()
    if name not in files.case.remote_files and not path.exists():
        raise OptionalFileError(f"{path} is absent")
    return files.locate(name if name in files.case.remote_files else str(path))


def _pinned(path: Path, sha256: str, files: FileFinder) -> Path:
    if files.cache.file_digest(path) != sha256:
        raise BadFileError(
            f"{path} is not the file from which the references of {files.case.name} were made; "
            "pin them again with 'mlassay export'"
        )
    return path


def checkpoint_reader(
    paths: list[Path], opened: ExitStack
) -> Callable[[TensorEntry], Iterable[Tensor]]:
    """Return a function that reads a tensor by name, in the type that is asked for."""
    import ml_dtypes  # noqa: F401  # Gives numpy the bf16 in which checkpoints may be.
    from safetensors import safe_open

    holders = {}
    for path in paths:
        file = opened.enter_context(safe_open(path, "numpy"))  # type: ignore[no-untyped-call,unused-ignore]
        holders.update(dict.fromkeys(file.keys(), (path, file)))

    def values(parameter: TensorEntry) -> Iterator[Tensor]:
        # transformers 5 saves a CLIP text model without the prefix that published files have.
        key = parameter.name
        key = key if key in holders else key.removeprefix("text_model.")
        if key not in holders:
            raise BadFileError(f"{paths[0]} has no tensor '{parameter.name}'")
        path, file = holders[key]
        is_fp8 = file.get_slice(key).get_dtype().startswith("F8")
        tensor = _fp8_tensor(path, key) if is_fp8 else file.get_tensor(key)
        if tensor.shape != parameter.shape:
            raise BadFileError(
                f"{paths[0]}: '{parameter.name}' has the shape {list(tensor.shape)}, "
                f"but the model needs {list(parameter.shape)}"
            )
        yield tensor.astype(DTYPES[parameter.dtype], copy=False)

    return values


def _fp8_tensor(path: Path, key: str) -> Tensor:
    """The library gives fp8 to PyTorch, but not to numpy."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entry = json.loads(file.read(length))[key]
        file.seek(entry["data_offsets"][0], os.SEEK_CUR)
        name = entry["dtype"].replace("F8_", "f8")
        return read_raw(file, path, entry["shape"], DTYPES[name if name in DTYPES else f"{name}FN"])


def write_weights(
    folder: Path,
    parameters: Sequence[Weight],
    values: Callable[[Weight], Iterable[Tensor]],
    files: FileFinder,
) -> str:
    """Write the file and return the checksum of its values. The library cannot stream."""
    header, total = _header(parameters)
    if (free := shutil.disk_usage(folder).free) < total:
        raise UnfitError(
            f"the weights take {total // MIB:,} MiB, but {files.cache.root} has {free // MIB:,} "
            "MiB free; free some space or give another --cache-dir"
        )
    digest = hashlib.sha256()
    with (folder / WEIGHTS_FILE).open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for parameter in parameters:
            files.report(f"writing weights: {file.tell() // MIB:,} of {total // MIB:,} MiB")
            for chunk in values(parameter):
                digest.update(raw := chunk.tobytes())
                file.write(raw)
    return digest.hexdigest()


def _header(parameters: Sequence[TensorEntry]) -> tuple[bytes, int]:
    entries, offset = {}, 0
    for parameter in parameters:
        end = offset + byte_count(parameter.shape, DTYPES[parameter.dtype])
        dtype = "BOOL" if parameter.dtype == "i1" else parameter.dtype.upper().replace("UI", "U")
        entries[parameter.name] = {
            "dtype": dtype,
            "shape": parameter.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    return header + b" " * (-(len(header) + 8) % _ALIGNMENT), offset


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
