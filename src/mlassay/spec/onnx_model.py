"""A case's ONNX model as a back end needs it: loadable, with static shapes and all its weights.

A small model that is complete is used where it lies. Any other is assembled in the cache.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from mlassay.spec.case import Weights
from mlassay.spec.case_file import ParameterManifest
from mlassay.spec.file_finder import FileFinder
from mlassay.spec.weights import WEIGHTS_FILE, scope_weights
from mlassay.system.cache import digest_of
from mlassay.system.errors import OptionalFileError
from mlassay.system.files import MIB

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


@dataclass(frozen=True)
class OnnxModel:
    path: Path
    """An ordinary .onnx file, with any external data beside it."""
    digest: str
    """Of the model and its data."""
    bare_graph: Path | None = None
    """Of an assembled model: the same graph, taking its large weights as further inputs."""
    input_count: int = 0
    """How many of the bare graph's inputs are not weights."""
    weights: Weights | None = None
    """The values of the other inputs, by name. The same file is the model's external data."""


def onnx_model(files: FileFinder) -> OnnxModel:
    document, graph = files.case.document, files.locate(str(files.case.onnx))
    digest = files.cache.file_digest(graph)
    if document is None or (not document.dynamic_shapes and _is_plain(graph)):
        return OnnxModel(graph, digest)
    sources = {name: _source(name, files) for name in _locations(graph, digest, files)}
    kinds = {str(kind): spec for kind, spec in document.weights.items()}
    own_inputs = kinds[files.case.variant].inputs if kinds else None
    inputs = document.inputs if own_inputs is None else own_inputs

    def build(folder: Path) -> None:
        from mlassay.spec.onnx_assembly import assemble

        files.report(f"assembling {graph.name}")
        assemble(graph, inputs, sources, folder, files)

    shapes = [(item.name, item.shape, item.dtype) for item in (*inputs, *document.outputs)]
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


def _is_plain(graph: Path) -> bool:
    return graph.stat().st_size <= _LARGEST_PLAIN and _EXTERNAL_DATA not in graph.read_bytes()


def _locations(graph: Path, digest: str, files: FileFinder) -> list[str]:
    """Name the graph's external data. The answer is kept, to spare later runs the parsing."""

    def build(folder: Path) -> None:
        from mlassay.spec.onnx_graphs import external_locations, read_graph

        (folder / _NOTE_FILE).write_text(json.dumps(external_locations(read_graph(graph))))

    entry = files.cache.entry("onnx", [_FORMAT, digest], build)
    return list(json.loads((entry.folder / _NOTE_FILE).read_bytes()))


def _source(location: str, files: FileFinder) -> Source:
    """A location is one of the case's parameter scopes, or else a file beside the graph."""
    case = files.case
    if case.document is None or location not in case.document.parameters:
        return files.locate(str(Path(str(case.onnx)).parent / location))
    source = scope_weights(location, files).source
    if isinstance(source, Path) and source.suffix != ".safetensors":
        raise OptionalFileError(f"the weights are pinned as {source.name}, which only IREE reads")
    return source


def _identity(source: Source, files: FileFinder) -> str:
    return (
        files.cache.file_digest(source) if isinstance(source, Path) else f"splats {source.sha256}"
    )
