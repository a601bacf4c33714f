"""Tensors in .npy, .npz and .pb files and in raw buffers, with errors that name the file."""

import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, BinaryIO
from zipfile import BadZipFile, ZipFile

import numpy as np

from mlassay.errors import BadFileError
from mlassay.numerics.element_types import (
    DTYPES,
    Shape,
    Tensor,
    byte_count,
    describe,
    from_bytes,
    raw_view,
)


def read_npy(file: IO[bytes], path: Path) -> Tensor:
    """Read the next array: one .npy file may hold several."""
    try:
        tensor: Tensor = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as error:
        raise BadFileError(f"{path} is not a whole .npy array: {error}") from error
    if tensor.dtype == np.dtype("V2"):  # How numpy saves bf16, a type that it does not know.
        return tensor.view(DTYPES["bf16"])
    return tensor.astype(tensor.dtype.newbyteorder("="), copy=False)


def read_npz(path: Path) -> dict[str, Tensor]:
    try:
        with ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): read_npy(archive.open(name), path / name)
                for name in archive.namelist()
            }
    except (BadZipFile, zlib.error) as error:
        raise BadFileError(f"{path} is not a whole .npz file: {error}") from error


def read_pb(path: Path) -> tuple[str, Tensor]:
    """Read one of ONNX's TensorProto files. Return its name, which may be empty, and its values."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

    try:
        tensor = onnx.load_tensor(path, "protobuf")
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise BadFileError(f"{path} is not a whole ONNX tensor: {error}") from error


def read_raw(file: BinaryIO, path: Path, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    needed, left = byte_count(shape, dtype), path.stat().st_size - file.tell()
    if left < needed:
        raise BadFileError(
            f"{path} is too short: {describe(shape, dtype)} takes {needed:,} bytes, it has {left:,}"
        )
    return from_bytes(file.read(needed), shape, dtype)


def write_raw(path: Path, tensor: Tensor) -> None:
    path.write_bytes(raw_view(tensor))


def refuse_unread_bytes(path: Path, read: int) -> None:
    """A file with bytes to spare has another shape or type, or more arrays than are used."""
    if (size := path.stat().st_size) > read:
        raise BadFileError(f"{path} is too long: it has {size:,} bytes, of which {read:,} are used")


def read_tensor(path: Path, name: str, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    """Read a file of one tensor. `name` is the case's name for it: a download may have another."""
    with path.open("rb") as file:
        if name.endswith(".npy"):
            tensor = read_npy(file, path)
        else:
            tensor = read_raw(file, path, shape, dtype)
        refuse_unread_bytes(path, file.tell())
    return as_declared(tensor, dtype)


def as_declared(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """numpy saves f8 as bare bytes, which do not say which of its kinds they are."""
    if tensor.dtype == np.dtype("V1") and dtype.itemsize == 1:
        return tensor.view(dtype)
    return tensor
