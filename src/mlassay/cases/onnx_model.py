"""Keeping in the cache an ONNX model with all its weights, and with static shapes where asked."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import BaseModel

from mlassay.cases.case import FileFinder, OnnxModel, Weights
from mlassay.cases.case_file import InputSpec, ParameterManifest, TensorEntry
from mlassay.cases.weights import WEIGHTS_FILE
from mlassay.storage.cache import digest_of
from mlassay.storage.files import MIB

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
    outputs: Sequence[TensorEntry],
    source_of: Callable[[str], Source],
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
        from mlassay.cases.onnx_assembly import assemble

        files.report(f"assembling {graph.name}")
        assemble(graph, None if keep_dynamic else (inputs, outputs), sources, folder, files)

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


def _identity(source: Source, files: FileFinder) -> str:
    return (
        files.cache.file_digest(source) if isinstance(source, Path) else f"splats {source.sha256}"
    )
