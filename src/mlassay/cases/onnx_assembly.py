"""Putting an ONNX graph and its weights together, one tensor at a time.

The large weights go into one safetensors file. The model points into it by offset, as ONNX's
external data, and a stack that takes parameters by name reads the same file.

A graph without weights has external tensors with the key `tensor` in place of an offset: the name
under which the `location`, a safetensors file or a parameter scope, holds the values.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper
from safetensors import SafetensorError

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import TensorEntry, splat_value
from mlassay.cases.onnx_model import BARE_GRAPH_FILE, MODEL_FILE, Source
from mlassay.cases.weights import WEIGHTS_FILE, checkpoint_reader, write_weights
from mlassay.errors import BadFileError
from mlassay.graphs import onnx_graphs
from mlassay.numerics.element_types import DTYPES, Tensor, byte_count, type_name
from mlassay.numerics.tensor_files import read_raw

# Shapes, axes and scales are smaller than this, and compilers need those as constants.
_SMALLEST_WEIGHT = 1024
_WEIGHT_TYPES = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "ui8")


def assemble(
    graph: Path,
    shapes: tuple[Sequence[TensorEntry], Sequence[TensorEntry]] | None,
    sources: Mapping[str, Source],
    folder: Path,
    files: FileFinder,
) -> None:
    """`shapes` are the inputs and the outputs to which dynamic dimensions are fixed, if any."""
    model = onnx_graphs.read_graph(graph)
    if shapes:
        inputs = {entry.name: entry.type for entry in shapes[0]}
        onnx_graphs.fix_shapes(model, inputs, {e.name: e.type for e in shapes[1]}, graph)
    # Widest elements first: the file allows no padding, and each tensor must be aligned.
    large = sorted(filter(_is_weight, model.graph.initializer), key=lambda t: -_dtype(t).itemsize)
    # By number, since the graph's own names may hold characters that a stack rewrites.
    weights = {_type_of(tensor, f"mlassay.{index}"): tensor for index, tensor in enumerate(large)}
    with ExitStack() as opened:
        read = _Reader(graph, sources, opened).read
        if weights:
            write_weights(folder, list(weights), lambda entry: [read(weights[entry])], files)
        moved = set(map(id, large))
        for tensor in onnx_graphs.external_tensors(model):
            if id(tensor) not in moved:
                tensor.CopyFrom(numpy_helper.from_array(read(tensor), tensor.name))
    if weights:
        _point_into(folder / WEIGHTS_FILE, weights)
    onnx.save(model, folder / MODEL_FILE)
    _take_as_inputs(model, weights)
    onnx.save(model, folder / BARE_GRAPH_FILE)


class _Reader:
    def __init__(self, graph: Path, sources: Mapping[str, Source], opened: ExitStack) -> None:
        self._graph, self._sources, self._opened = graph, sources, opened
        self._by_name: dict[Path, Callable[[TensorEntry], Iterable[Tensor]]] = {}

    def read(self, tensor: TensorProto) -> Tensor:
        if tensor.data_location != TensorProto.EXTERNAL:
            return self._inline(tensor)
        where, shape = onnx_graphs.external_data(tensor), tuple(tensor.dims)
        source = self._sources[where["location"]]
        if not isinstance(source, Path):
            value = {p.name: splat_value(p) for p in source.parameters}[where["tensor"]]
            return np.full(shape, value, _dtype(tensor))
        if "tensor" in where:
            return self._named(source, _type_of(tensor, where["tensor"]))
        with source.open("rb") as file:
            file.seek(int(where.get("offset", 0)))
            return read_raw(file, source, shape, _dtype(tensor))

    def _inline(self, tensor: TensorProto) -> Tensor:
        try:
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise BadFileError(f"{self._graph}: '{tensor.name}' is corrupt: {error}") from error

    def _named(self, source: Path, wanted: TensorEntry) -> Tensor:
        try:
            if source not in self._by_name:
                self._by_name[source] = checkpoint_reader([source], self._opened)
            (values,) = self._by_name[source](wanted)
        except SafetensorError as error:
            raise BadFileError(f"{source} is not a whole safetensors file: {error}") from error
        return values


def _dtype(tensor: TensorProto) -> np.dtype[np.generic]:
    return onnx_graphs.element_type(tensor.data_type)


def _type_of(tensor: TensorProto, name: str) -> TensorEntry:
    return TensorEntry(name=name, shape=tuple(tensor.dims), dtype=type_name(_dtype(tensor)))


def _is_weight(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) >= _SMALLEST_WEIGHT and type_name(_dtype(tensor)) in _WEIGHT_TYPES


def _point_into(data: Path, weights: Mapping[TensorEntry, TensorProto]) -> None:
    lengths = [byte_count(entry.shape, DTYPES[entry.dtype]) for entry in weights]
    offset = data.stat().st_size - sum(lengths)
    for tensor, length in zip(weights.values(), lengths, strict=True):
        onnx_graphs.point_at(tensor, location=data.name, offset=offset, length=length)
        offset += length


def _take_as_inputs(model: ModelProto, weights: Mapping[TensorEntry, TensorProto]) -> None:
    graph = model.graph
    for entry, tensor in weights.items():
        graph.input.append(helper.make_tensor_value_info(entry.name, tensor.data_type, entry.shape))
        graph.node.insert(0, helper.make_node("Identity", [entry.name], [tensor.name]))
    onnx_graphs.keep_only(graph.initializer, [not _is_weight(t) for t in graph.initializer])
