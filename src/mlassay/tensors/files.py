"""Reading tensors from .npy files and raw buffers, with errors that name the file."""

from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from mlassay.numerics.element_types import Shape, Tensor, byte_count, describe, from_bytes
from mlassay.system.errors import BadFileError


def read_npy(file: BinaryIO, path: Path) -> Tensor:
    """Read the next array: one .npy file may hold several."""
    try:
        tensor: Tensor = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as error:
        raise BadFileError(f"{path} is not a whole .npy array: {error}") from error
    return tensor.astype(tensor.dtype.newbyteorder("="), copy=False)


def read_raw(file: BinaryIO, path: Path, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    needed, left = byte_count(shape, dtype), path.stat().st_size - file.tell()
    if left < needed:
        raise BadFileError(
            f"{path} is too short: {describe(shape, dtype)} takes {needed:,} bytes, it has {left:,}"
        )
    return from_bytes(file.read(needed), shape, dtype)


def refuse_unread_bytes(path: Path, read: int) -> None:
    """A raw file with bytes to spare was written for another shape or type."""
    if (size := path.stat().st_size) > read:
        raise BadFileError(f"{path} is too long: it has {size:,} bytes, of which {read:,} are used")


def read_tensor(path: Path, name: str, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    """Read a file of one tensor. `name` is the case's name for it: a download may have another."""
    with path.open("rb") as file:
        if name.endswith(".npy"):
            return read_npy(file, path)
        tensor = read_raw(file, path, shape, dtype)
        refuse_unread_bytes(path, file.tell())
        return tensor
