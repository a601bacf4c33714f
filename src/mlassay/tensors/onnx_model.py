"""Keeping in the cache an ONNX model that has static shapes and all its weights."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from mlassay.spec.case_file import InputSpec, ParameterManifest, TensorType
from mlassay.spec.cases import FileFinder, OnnxModel, Weights
from mlassay.system.cache import digest_of
from mlassay.system.files import MIB
from mlassay.tensors.weights import WEIGHTS_FILE

MODEL_FILE = "model.onnx"
BARE_GRAPH_FILE = "graph.onnx"
_FORMAT = "mlassay_assembled_onnx_v1"
_NOTE_FILE = "note.json"
_SCOPE = "model"
_LARGEST_PLAIN = 8 * MIB
# How protobuf spells the key that every external tensor has. A chance match only costs time.
_EXTERNAL_DATA = b"\x0a\x08location"

Source = Path | ParameterManifest
"""What holds some of a graph's external tensors. A manifest stands for splats."""


def assembled_model(
    graph: Path,
    inputs: Sequence[InputSpec],
    outputs: Sequence[TensorType],
    source_of: Callable[[str], Source],
    files: FileFinder,
) -> OnnxModel:
    """`source_of` finds what holds the external tensors of one location."""
    digest = files.cache.file_digest(graph)
    sources = {name: source_of(name) for name in _locations(graph, digest, files)}

    def build(folder: Path) -> None:
        from mlassay.tensors.onnx_assembly import assemble

        files.report(f"assembling {graph.name}")
        assemble(graph, inputs, outputs, sources, folder, files)

    shapes = [(item.name, item.shape, item.dtype) for item in (*inputs, *outputs)]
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


def _locations(graph: Path, digest: str, files: FileFinder) -> list[str]:
    """Name the graph's external data. The answer is kept, to spare later runs the parsing."""

    def build(folder: Path) -> None:
        from mlassay.tensors.onnx_graphs import external_locations, read_graph

        (folder / _NOTE_FILE).write_text(json.dumps(external_locations(read_graph(graph))))

    entry = files.cache.entry("onnx", [_FORMAT, digest], build)
    return list(json.loads((entry.folder / _NOTE_FILE).read_bytes()))


def _identity(source: Source, files: FileFinder) -> str:
    return (
        files.cache.file_digest(source) if isinstance(source, Path) else f"splats {source.sha256}"
    )
