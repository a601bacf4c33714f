"""Assembling in the cache an ONNX model with all its weights, and with static shapes where asked.

The large weights go into one safetensors file, a tensor at a time. The model points into it by
offset, as ONNX's external data, and a stack that takes parameters by name reads the same file.

A graph without weights has external tensors with the key `tensor` in place of an offset: the name
under which the `location`, a safetensors file or a parameter scope, holds the values.

onnx is slow to import and a cached model does not need it, so it is imported where it is used.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from pydantic import BaseModel

from mlassay.cases.case import Argument, FileFinder, Invocation, OnnxModel, Weights
from mlassay.cases.case_file import ParameterManifest, TensorEntry, splat_value
from mlassay.cases.weights import WEIGHTS_FILE, checkpoint_reader, write_weights
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, byte_count, type_name
from mlassay.numerics.tensor_files import read_raw
from mlassay.storage.cache import digest_of
from mlassay.storage.files import MIB

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

Named = TypeVar("Named", Argument, Reference)
MODEL_FILE = "model.onnx"
BARE_GRAPH_FILE = "graph.onnx"
_FORMAT = "mlassay_assembled_onnx_v1"
_NOTE_FILE = "note.json"
_SCOPE = "model"
_LARGEST_PLAIN = 8 * MIB
# How protobuf spells the key that every external tensor has. A chance match only costs time.
_EXTERNAL_DATA = b"\x0a\x08location"
# Shapes, axes and scales are smaller than this, and compilers need those as constants.
_SMALLEST_WEIGHT = 1024
_WEIGHT_TYPES = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "ui8")

TensorSource = Path | ParameterManifest
"""What holds some of a graph's external tensors. A manifest stands for splats."""


def assembled_model(
    graph: Path,
    inputs: Sequence[TensorEntry],
    outputs: Sequence[TensorEntry],
    source_of: Callable[[str], TensorSource],
    files: FileFinder,
    *,
    keep_dynamic: bool = False,
) -> OnnxModel:
    """`source_of` finds what holds the external tensors of one location.

    The model is fixed to the shapes of these inputs and outputs, unless `keep_dynamic` is set.
    """
    digest = files.cache.file_digest(graph)
    sources = {name: source_of(name) for name in graph_names(graph, files).locations}

    def build(folder: Path) -> None:
        from mlassay.graphs.onnx_graphs import fix_shapes, read_graph

        files.report(f"assembling {graph.name}")
        model = read_graph(graph)
        if not keep_dynamic:
            input_types = {item.name: item.type for item in inputs}
            fix_shapes(model, input_types, {item.name: item.type for item in outputs}, graph)
        with ExitStack() as opened:
            _assemble(model, _TensorReader(graph, sources, opened), folder, files)

    shapes = [(item.name, item.shape, item.dtype) for item in (*inputs, *outputs)]
    if keep_dynamic:  # One entry, and so one program, for all sizes.
        shapes = []
    data = {name: _identity(source, files) for name, source in sources.items()}
    entry = files.cache.entry("onnx", [_FORMAT, digest, shapes, data], build)
    has_weights = WEIGHTS_FILE in entry.digests
    return OnnxModel(
        entry.folder / MODEL_FILE,
        digest_of(entry.digests),
        entry.folder / BARE_GRAPH_FILE,
        len(inputs),
        Weights(_SCOPE, entry.folder / WEIGHTS_FILE) if has_weights else None,
    )


def is_plain(graph: Path) -> bool:
    """Tell whether the model is small and holds all its weights."""
    return graph.stat().st_size <= _LARGEST_PLAIN and _EXTERNAL_DATA not in graph.read_bytes()


class GraphNames(BaseModel):
    inputs: list[str]
    outputs: list[str]
    locations: list[str]
    """Of its external data."""


def graph_names(graph: Path, files: FileFinder) -> GraphNames:
    """The answer is kept, to spare later runs the import of onnx and the parsing."""

    def build(folder: Path) -> None:
        from mlassay.graphs.onnx_graphs import external_locations, read_graph

        model = read_graph(graph)
        names = GraphNames(
            inputs=[info.name for info in model.graph.input],
            outputs=[info.name for info in model.graph.output],
            locations=external_locations(model),
        )
        (folder / _NOTE_FILE).write_text(names.model_dump_json())

    entry = files.cache.entry("onnx", ["names", files.cache.file_digest(graph)], build)
    return GraphNames.model_validate_json((entry.folder / _NOTE_FILE).read_bytes())


def in_graph_order(invocation: Invocation, files: FileFinder) -> Invocation:
    """Bind inputs and outputs by name, for the stacks that take them by position."""
    case = files.case
    names = graph_names(files.locate(str(case.onnx)), files)
    arguments = _by_name(invocation.arguments, names.inputs, "input", case.file)
    if None in arguments:
        lacking = names.inputs[arguments.index(None)]
        raise BadFileError(f"{case.file} lacks the model's input '{lacking}'")
    invocation = replace(invocation, arguments=tuple(filter(None, arguments)))
    if not invocation.references:
        return invocation
    given = list(filter(None, invocation.references))
    references = _by_name(given, names.outputs, "output", case.file)
    return replace(invocation, references=tuple(references))


def _by_name(
    items: Sequence[Named], names: list[str], what: str, origin: Path
) -> list[Named | None]:
    """Return the item for each of the graph's names, or None where the case gives none."""
    if [item.name for item in items] == names:  # A graph may give one value twice.
        return list(items)
    found: dict[str, Named] = {}
    for item in items:
        if item.name in found:
            raise BadFileError(f"{origin} gives the {what} '{item.name}' twice")
        if item.name not in names:
            hint = did_you_mean(item.name, names) or f"; it has {', '.join(names)}"
            raise BadFileError(
                f"{origin} has the {what} '{item.name}', which the model lacks{hint}"
            )
        found[item.name] = item
    return [found.get(name) for name in names]


def _identity(source: TensorSource, files: FileFinder) -> str:
    if isinstance(source, Path):
        return files.cache.file_digest(source)
    return f"splats {source.sha256}"


def _assemble(
    model: "ModelProto", reader: "_TensorReader", folder: Path, files: FileFinder
) -> None:
    """Write the weights, the model that points at them, and the graph that takes them as inputs."""
    import onnx

    from mlassay.graphs import onnx_graphs

    graph = model.graph
    large = list(filter(_is_weight, graph.initializer))
    # Widest elements first: the file allows no padding, and each tensor must be aligned.
    large.sort(key=lambda tensor: -_dtype(tensor).itemsize)
    # By number, since the graph's own names may hold characters that a stack rewrites.
    weights = {_entry(tensor, f"mlassay.{index}"): tensor for index, tensor in enumerate(large)}
    moved = set(map(id, large))
    if weights:
        write_weights(folder, list(weights), lambda entry: [reader.read(weights[entry])], files)
        lengths = [byte_count(entry.shape, DTYPES[entry.dtype]) for entry in weights]
        offset = (folder / WEIGHTS_FILE).stat().st_size - sum(lengths)
        for tensor, length in zip(large, lengths, strict=True):
            onnx_graphs.point_at(tensor, location=WEIGHTS_FILE, offset=offset, length=length)
            offset += length
    for tensor in onnx_graphs.external_tensors(model):
        if id(tensor) not in moved:
            tensor.CopyFrom(onnx.numpy_helper.from_array(reader.read(tensor), tensor.name))
    onnx.save(model, folder / MODEL_FILE)

    for entry, tensor in weights.items():
        info = onnx.helper.make_tensor_value_info(entry.name, tensor.data_type, entry.shape)
        graph.input.append(info)
        graph.node.insert(0, onnx.helper.make_node("Identity", [entry.name], [tensor.name]))
    onnx_graphs.keep_only(graph.initializer, [not _is_weight(t) for t in graph.initializer])
    onnx.save(model, folder / BARE_GRAPH_FILE)


class _TensorReader:
    """Reads a graph's tensors wherever they lie. Files stay open until `opened` is closed."""

    def __init__(self, graph: Path, sources: Mapping[str, TensorSource], opened: ExitStack) -> None:
        self._graph, self._sources, self._opened = graph, sources, opened
        self._by_name: dict[Path, Callable[[TensorEntry], Iterable[Tensor]]] = {}

    def read(self, tensor: "TensorProto") -> Tensor:
        from onnx import numpy_helper

        from mlassay.graphs.onnx_graphs import external_data

        if tensor.data_location != tensor.EXTERNAL:
            try:
                return numpy_helper.to_array(tensor)
            except ValueError as error:
                raise BadFileError(f"{self._graph}: '{tensor.name}' is corrupt: {error}") from error
        where, shape = external_data(tensor), tuple(tensor.dims)
        source = self._sources[where["location"]]
        if not isinstance(source, Path):
            value = {p.name: splat_value(p) for p in source.parameters}[where["tensor"]]
            return np.full(shape, value, _dtype(tensor))
        if "tensor" in where:
            return self._named(source, _entry(tensor, where["tensor"]))
        with source.open("rb") as file:
            file.seek(int(where.get("offset", 0)))
            return read_raw(file, source, shape, _dtype(tensor))

    def _named(self, source: Path, wanted: TensorEntry) -> Tensor:
        from safetensors import SafetensorError

        try:
            if source not in self._by_name:
                self._by_name[source] = checkpoint_reader([source], self._opened)
            (values,) = self._by_name[source](wanted)
        except SafetensorError as error:
            raise BadFileError(f"{source} is not a whole safetensors file: {error}") from error
        return values


def _dtype(tensor: "TensorProto") -> np.dtype[np.generic]:
    from mlassay.graphs.onnx_graphs import element_type

    return element_type(tensor.data_type)


def _entry(tensor: "TensorProto", name: str) -> TensorEntry:
    return TensorEntry(name=name, shape=tuple(tensor.dims), dtype=type_name(_dtype(tensor)))


def _is_weight(tensor: "TensorProto") -> bool:
    return math.prod(tensor.dims) >= _SMALLEST_WEIGHT and type_name(_dtype(tensor)) in _WEIGHT_TYPES
