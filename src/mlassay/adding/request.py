"""What the user asks of `add`: options, and tensors as arrays or .npy, .npz, .pb and .bin files."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, bit_width, type_name
from mlassay.numerics.tensor_files import read_npz, read_pb, read_tensor
from mlassay.numerics.tensor_type import TensorType
from mlassay.options import full_path
from mlassay.storage.download import Report

Given = Mapping[str | int, Any]
"""Arrays, PyTorch tensors or paths, by the name or the position of an input or output."""

RAW_SUFFIXES = (".bin", ".raw")
_ZOO_DATA = "test_data_set_*"


@dataclass(frozen=True)
class UserData:
    """The inputs that the user gives for one test, and the outputs expected of them."""

    inputs: Given = field(default_factory=dict)
    expected: Given = field(default_factory=dict)
    name: str = ""


@dataclass(frozen=True)
class AddRequest:
    """The options of `mlassay add`, and the keywords of `mlassay.add`."""

    data: Sequence[UserData] = (UserData(),)
    is_sequence: bool = False
    """The data are successive calls, each of which starts in the state that the last one left."""
    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By a dimension's name, or by INPUT:AXIS. The n-th test takes the n-th size of each."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    seed: int = 0
    dynamic: bool = False
    """Keep an ONNX model's dimensions dynamic, also where they could be batch sizes."""
    trusted: str | None = None
    function: str | None = None
    reference_config: str | None = None
    layers: bool = False
    """Write the list of the model's layers, in place of a case."""
    parameters: Mapping[str, Path] = field(default_factory=dict)
    """The archive of each parameter scope. One under "" serves a module that has one scope."""
    force: bool = False


def with_zoo_data(source: str, request: AddRequest, report: Report) -> tuple[str, AddRequest]:
    """Take a folder as ONNX's Model Zoo lays it out: one model, and `test_data_set_N` folders."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if "://" not in source and folder.suffix == ".onnx" and any(folder.parent.glob(_ZOO_DATA)):
            report(f"note: the {_ZOO_DATA} beside the model are used only if you add its folder")
        return source, request
    models = [path for path in sorted(folder.glob("*.onnx")) if not path.name.startswith(".")]
    sets = [path for path in folder.glob(_ZOO_DATA) if path.is_dir()]
    sets.sort(key=lambda path: (len(path.name), path.name))  # 9 before 10.
    if len(models) != 1 or not sets:
        raise BadFileError(
            f"{folder} must hold one .onnx file and {_ZOO_DATA} folders, "
            f"but has {len(models)} and {len(sets)}"
        )
    if any(data.inputs or data.expected for data in request.data):
        raise UnfitError(f"{folder} has its own data; to give other data, add {models[0]}")
    data = [
        UserData(_numbered(path, "input"), _numbered(path, "output"), path.name) for path in sets
    ]
    return str(models[0]), replace(request, data=data)


def _numbered(folder: Path, what: str) -> dict[str | int, Path]:
    found: dict[str | int, Path] = {}
    for path in folder.iterdir():
        if named := re.fullmatch(rf"{what}_(\d+)\.pb", path.name):
            found[int(named[1])] = path
    if not found:
        raise BadFileError(f"{folder} holds no {what}_0.pb")
    return found


def as_given(tensors: Any) -> Given:
    """Take a mapping, a sequence, or one tensor or file alone."""
    if isinstance(tensors, Mapping):
        return dict(tensors)
    if isinstance(tensors, list | tuple):
        return dict(enumerate(tensors))
    return {0: tensors}


def read_given(
    given: Given,
    declared: Mapping[str, TensorType],
    what: str,
    sizes: Mapping[str, int] | None = None,
) -> dict[str, Tensor]:
    """Return the tensors by the names of the model's inputs or outputs, which are `declared`.

    A file that is given by position and names its tensors, as .npz does and .pb may, binds them by
    those names. A raw file takes the declared shape with the `sizes` of dynamic dimensions; without
    `sizes` it stays flat.
    """
    known = list(declared)
    found: list[tuple[str, Tensor]] = []
    for key, source in given.items():
        path = full_path(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
        if isinstance(key, int) and path and path.suffix == ".npz":
            found += read_npz(path).items()
            continue
        if isinstance(key, int) and key >= len(known):
            raise UnfitError(f"{len(given)} {what}s are given, but the model has {known}")
        name = known[key] if isinstance(key, int) else key
        refuse_unknown(what, [name], known)
        if path is None:
            tensor = as_array(source)
        elif path.suffix == ".pb":
            own_name, tensor = read_pb(path)
            if isinstance(key, int) and own_name in known:
                name = own_name
        else:
            tensor = _read_file(path, name, declared[name], sizes)
        found.append((name, tensor))
    names = [name for name, _ in found]
    refuse_unknown(what, names, known)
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
    if tensor.is_floating_point() and tensor.itemsize < 4:  # numpy itself has only f16 of these.
        name = str(tensor.dtype).removeprefix("torch.")
        if not hasattr(np, name) and not hasattr(ml_dtypes, name):
            raise UnfitError(f"a case cannot hold a tensor of {name}")
        return np.asarray(tensor.float().numpy()).astype(name, order="C")
    return np.array(tensor.numpy(), order="C")


def refuse_unknown(what: str, asked: Iterable[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it has {', '.join(known) or 'none'}"
            raise UnfitError(f"the model has no {what} '{name}'{hint}")


def _read_file(
    path: Path, name: str, declared: TensorType, sizes: Mapping[str, int] | None
) -> Tensor:
    dtype = DTYPES[declared.dtype]
    if path.suffix == ".npz":
        arrays = read_npz(path)
        if name not in arrays and len(arrays) != 1:
            raise BadFileError(f"{path} has no array '{name}'; it has {list(arrays)}")
        return arrays.get(name, next(iter(arrays.values())))
    if path.suffix in RAW_SUFFIXES:
        return read_tensor(path, path.name, _raw_shape(path, name, declared, sizes), dtype)
    return read_tensor(path, ".npy", (), dtype)


def _raw_shape(
    path: Path, name: str, declared: TensorType, sizes: Mapping[str, int] | None
) -> Shape:
    """The file's length sets one dimension that nothing else does."""
    count = 8 * path.stat().st_size // bit_width(DTYPES[declared.dtype])
    if sizes is None:
        return (count,)
    shape = [
        sizes.get(size, size) if isinstance(size, str) else size for size in declared.dimensions
    ]
    if declared.shape is None or sum(isinstance(size, str) for size in shape) > 1:
        raise UnfitError(f"{path} is a raw buffer, so the sizes of '{name}' need --dim")
    partly_sized = TensorType(tuple(shape), declared.dtype)
    return partly_sized.sized(count // max(math.prod(partly_sized.sized(1)), 1))
