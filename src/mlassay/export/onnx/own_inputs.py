"""Choosing inputs for a user's model: their own, or seeded ones that the model can take."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import GraphProto, ValueInfoProto

from mlassay.documents.reading import did_you_mean
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, is_integer, type_name
from mlassay.spec.case_file import InputSpec, SeededInput
from mlassay.system.errors import BadFileError, UnfitError
from mlassay.tensors.files import read_npy
from mlassay.tensors.onnx_graphs import dimensions, element_type, graphs_in

# These hand their first input on: with the same values, or for a table with the same rows.
_SAME_VALUES = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape"),
    *("Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
_SAME_ROWS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")
_PADDED_SHARE = 8


@dataclass(frozen=True)
class InputChoices:
    sizes: Mapping[str, tuple[int, ...]]
    """By a dimension's name, or by INPUT:AXIS."""
    files: Mapping[str, Path] | Mapping[str | int, Path]
    """By an input's name, or by its position."""
    ranges: Mapping[str, tuple[float, float]]
    seed: int = 0


@dataclass(frozen=True)
class ChosenInputs:
    by_batch_size: dict[int, tuple[InputSpec, ...]]
    given: dict[str, Tensor]
    """The user's own values, by the name of the file that will hold them."""


def choose_inputs(graph: GraphProto, choices: InputChoices) -> ChosenInputs:
    names = [info.name for info in graph.input]
    if any(isinstance(key, int) and key >= len(names) for key in choices.files):
        raise UnfitError(f"{len(choices.files)} inputs are given, but the model takes {names}")
    paths = {names[k] if isinstance(k, int) else k: path for k, path in choices.files.items()}
    _refuse_unknown("input", [*paths, *choices.ranges], names)
    if both := paths.keys() & choices.ranges.keys():
        raise UnfitError(f"'{min(both)}' has both --input and --range")
    given = {name: _read(path) for name, path in paths.items()}
    files = {name: f"input_{names.index(name)}.npy" for name in given}

    def spec(info: ValueInfoProto, shape: Shape) -> InputSpec:
        if info.name not in given:
            return _made_up(graph, info, shape, choices)
        dtype = type_name(given[info.name].dtype)
        return InputSpec(name=info.name, shape=shape, dtype=dtype, file=files[info.name])

    by_batch_size = {
        size: tuple(map(spec, graph.input, shapes))
        for size, shapes in _shapes(graph, choices.sizes, given).items()
    }
    return ChosenInputs(by_batch_size, {files[name]: given[name] for name in given})


def _refuse_unknown(what: str, asked: Iterable[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it has {', '.join(known) or 'none'}"
            raise UnfitError(f"the model has no {what} '{name}'{hint}")


def _read(path: Path) -> Tensor:
    with path.open("rb") as file:
        tensor = read_npy(file, path)
    if type_name(tensor.dtype) not in DTYPES:
        raise BadFileError(f"{path} holds {tensor.dtype}, which is not a type of numbers")
    return tensor


def _sides(info: ValueInfoProto) -> list[int | str]:
    # Some converters name every dynamic dimension "?", which then does not make them equal.
    return [
        f"{info.name}:{axis}" if size is None or size == "?" else size
        for axis, size in enumerate(dimensions(info))
    ]


def _shapes(
    graph: GraphProto, asked: Mapping[str, tuple[int, ...]], given: Mapping[str, Tensor]
) -> dict[int, list[Shape]]:
    """Return the shapes of all inputs, for each batch size."""
    sizes = _dimension_sizes(graph, asked, given)
    if len(several := {values for values in sizes.values() if len(values) > 1}) > 1:
        raise UnfitError("several sizes are batch sizes, so each such --dim must list the same")
    first = next((side for info in graph.input for side in _sides(info)[:1]), 1)
    batch_sizes = several.pop() if several else sizes.get(str(first), (1,))

    def shape(info: ValueInfoProto, index: int) -> Shape:
        if info.name in given:
            return given[info.name].shape
        options = [(side,) if isinstance(side, int) else sizes[side] for side in _sides(info)]
        return tuple(values[index % len(values)] for values in options)

    return {
        size or 1: [shape(info, index) for info in graph.input]
        for index, size in enumerate(batch_sizes)
    }


def _dimension_sizes(
    graph: GraphProto, asked: Mapping[str, tuple[int, ...]], given: Mapping[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    places = {
        f"{info.name}:{axis}": side
        for info in graph.input
        for axis, side in enumerate(_sides(info))
        if isinstance(side, str)
    }
    dynamic = list(dict.fromkeys(places.values()))
    sizes = {places.get(name, name): values for name, values in asked.items()}
    _refuse_unknown("dynamic dimension", sizes, dynamic)
    for info in graph.input:
        if info.name in given:
            for side, size in zip(_sides(info), given[info.name].shape, strict=False):
                if isinstance(side, str) and sizes.setdefault(side, (size,)) != (size,):
                    other = ",".join(map(str, sizes[side]))
                    raise UnfitError(f"'{side}' is {size} in the input '{info.name}', not {other}")
        elif not info.type.tensor_type.HasField("shape"):
            raise UnfitError(
                f"the model gives '{info.name}' no shape; use --input {info.name}=FILE"
            )
    if unset := [name for name in dynamic if name not in sizes]:
        options = " ".join(f"--dim {name}=SIZE" for name in unset)
        raise UnfitError(f"no size is set for {', '.join(map(repr, unset))}; add {options}")
    return sizes


def _made_up(
    graph: GraphProto, info: ValueInfoProto, shape: Shape, choices: InputChoices
) -> InputSpec:
    name, dtype = info.name, element_type(info.type.tensor_type.elem_type)
    kind = {"name": name, "shape": shape, "dtype": type_name(dtype)}
    bounds = choices.ranges.get(name)
    if bounds is None and len(shape) == 2 and (row := _sequence_row(name, shape[1], dtype)):
        return InputSpec.model_validate(kind | {"values": row * shape[0]})
    low, high = bounds or _usual_range(graph, name, dtype)
    if is_integer(dtype):
        low, high = math.ceil(low), math.floor(high) + 1  # Seeded integers are rounded down.
        held = np.array([low, high - 1], np.float64)
        if low >= high or (held.astype(dtype) != held).any():
            raise UnfitError(f"the range of '{name}' does not fit its type, {type_name(dtype)}")
    values = SeededInput(seed=choices.seed, center=(low + high) / 2, spread=(high - low) / 2)
    return InputSpec.model_validate(kind | {"seeded": values})


def _sequence_row(name: str, length: int, dtype: np.dtype[np.generic]) -> list[int]:
    if "mask" in name.lower():
        padding = length // _PADDED_SHARE  # With no padding, a mask that is ignored would pass.
        return [1] * (length - padding) + [0] * padding
    return list(range(length)) if "position" in name.lower() and is_integer(dtype) else []


def _usual_range(graph: GraphProto, name: str, dtype: np.dtype[np.generic]) -> tuple[float, float]:
    if not is_integer(dtype):
        return -1.0, 1.0
    if "mask" in name.lower():
        return 1, 1
    if rows := min(_tables_indexed_by(graph, name), default=0):
        return 0, rows - 1
    return {"ui8": (0, 255), "i8": (-128, 127)}.get(type_name(dtype), (0, 1))


def _tables_indexed_by(graph: GraphProto, name: str) -> Iterator[int]:
    """Yield the length of each constant table in which the input looks up rows."""
    graphs, indices = list(graphs_in(graph)), {name}
    tables = {tensor.name: tuple(tensor.dims) for one in graphs for tensor in one.initializer}
    for node in (node for one in graphs for node in one.node):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            tables[node.output[0]] = tuple(attributes["value"].t.dims)
        if node.op_type in _SAME_ROWS and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        if node.op_type in _SAME_VALUES and node.input[0] in indices:
            indices.add(node.output[0])
        if node.op_type == "Gather" and node.input[1] in indices and node.input[0] in tables:
            yield tables[node.input[0]][attributes["axis"].i if "axis" in attributes else 0]
