"""The tensors that a user hands over: arrays, or .npy, .npz, .pb and raw .bin files."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlassay.adding.model import Port
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, bit_width, type_name
from mlassay.numerics.tensor_files import read_npz, read_pb, read_tensor
from mlassay.options import full_path

Given = Mapping[str | int, Any]
"""Arrays, PyTorch tensors or paths, by a port's name or by its position."""

_RAW_SUFFIXES = (".bin", ".raw")


def as_given(tensors: Any) -> Given:
    """Take a mapping, a sequence, or one tensor or file alone."""
    if isinstance(tensors, Mapping):
        return dict(tensors)
    if isinstance(tensors, list | tuple):
        return dict(enumerate(tensors))
    return {0: tensors}


def read_given(
    given: Given, ports: Sequence[Port], what: str, sizes: Mapping[str, int] | None = None
) -> dict[str, Tensor]:
    """Return the tensors by the names of their ports.

    A file that is given by position and names its tensors, as .npz does and .pb may, binds them by
    those names. A raw file takes its port's shape with the `sizes` of dynamic dimensions; without
    `sizes` it stays flat.
    """
    by_name = {port.name: port for port in ports}
    found: list[tuple[str, Tensor]] = []
    for key, source in given.items():
        path = full_path(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
        if isinstance(key, int) and path and path.suffix == ".npz":
            found += read_npz(path).items()
            continue
        if isinstance(key, int) and key >= len(ports):
            raise UnfitError(f"{len(given)} {what}s are given, but the model has {list(by_name)}")
        name = ports[key].name if isinstance(key, int) else key
        refuse_unknown(what, [name], list(by_name))
        if path and path.suffix == ".pb":
            own_name, tensor = read_pb(path)
            found.append(
                (own_name if isinstance(key, int) and own_name in by_name else name, tensor)
            )
        elif path:
            found.append((name, _read_file(path, by_name[name], sizes)))
        else:
            found.append((name, as_array(source)))
    names = [name for name, _ in found]
    refuse_unknown(what, names, list(by_name))
    for name, tensor in found:
        if names.count(name) > 1:
            raise UnfitError(f"the {what} '{name}' is given twice")
        if type_name(tensor.dtype) not in DTYPES:
            raise BadFileError(f"'{name}' is given as {tensor.dtype}, not as a type of numbers")
    return dict(found)


def as_array(value: Any) -> Tensor:
    """Convert a PyTorch tensor without importing torch."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return np.asarray(tensor.float().numpy()).astype(DTYPES["bf16"])
    return np.array(tensor.numpy(), order="C")


def refuse_unknown(what: str, asked: Iterable[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it has {', '.join(known) or 'none'}"
            raise UnfitError(f"the model has no {what} '{name}'{hint}")


def _read_file(path: Path, port: Port, sizes: Mapping[str, int] | None) -> Tensor:
    if path.suffix == ".npz":
        arrays = read_npz(path)
        if port.name not in arrays and len(arrays) != 1:
            raise BadFileError(f"{path} has no array '{port.name}'; it has {list(arrays)}")
        return arrays.get(port.name, next(iter(arrays.values())))
    if path.suffix in _RAW_SUFFIXES:
        return read_tensor(path, path.name, _raw_shape(path, port, sizes), port.dtype)
    return read_tensor(path, ".npy", (), port.dtype)


def _raw_shape(path: Path, port: Port, sizes: Mapping[str, int] | None) -> Shape:
    """The file's length sets one dimension that nothing else does."""
    count = 8 * path.stat().st_size // bit_width(port.dtype)
    if sizes is None:
        return (count,)
    sides = [sizes.get(side, side) if isinstance(side, str) else side for side in port.sides or ()]
    unset = [side for side in sides if isinstance(side, str)]
    if port.sides is None or len(unset) > 1:
        raise UnfitError(f"{path} is a raw buffer, so the sizes of '{port.name}' need --dim")
    rest = math.prod(side for side in sides if isinstance(side, int))
    return tuple(side if isinstance(side, int) else count // max(rest, 1) for side in sides)
