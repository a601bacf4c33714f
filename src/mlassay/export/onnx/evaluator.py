"""Evaluating a case's ONNX model, and rewritten copies of it, in ONNX Runtime."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
from onnx import ModelProto
from safetensors.numpy import load_file

from mlassay.cases.case_json import cases_of
from mlassay.numerics.element_types import Tensor
from mlassay.spec.case_file import CaseFile
from mlassay.spec.cases import FileFinder
from mlassay.spec.suite import Suite
from mlassay.system.cache import Cache
from mlassay.system.errors import BadFileError
from mlassay.tensors.onnx_graphs import read_graph

Outputs = dict[str, Tensor]
_ONLY_FATAL = 4


class EvaluationError(BadFileError):
    """ONNX Runtime cannot load or run a graph."""


@dataclass(frozen=True)
class Evaluator:
    """A graph that takes its large weights as inputs, so that copies of it cost nothing."""

    origin: Path
    graph: ModelProto
    arguments: Sequence[Tensor]

    def run(self, graph: ModelProto | None = None, times: int = 1) -> list[Outputs]:
        """Run the graph as it is written: fused kernels would round in their own ways."""
        graph = graph or self.graph
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _ONLY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        names = [info.name for info in graph.graph.output]
        feeds = {i.name: value for i, value in zip(graph.graph.input, self.arguments, strict=True)}
        try:
            session = onnxruntime.InferenceSession(
                graph.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            return [dict(zip(names, session.run(names, feeds), strict=True)) for _ in range(times)]
        except Exception as error:  # Its many error classes share no other base.
            raise EvaluationError(f"ONNX Runtime cannot run {self.origin}: {error}") from error


@contextmanager
def draft_files(folder: Path, document: CaseFile) -> Iterator[FileFinder]:
    """Treat a document as the case of `folder`, with a cache that is then thrown away."""
    case = cases_of(document, folder, Suite(folder.parent))[0]
    with tempfile.TemporaryDirectory(prefix="mlassay-") as cache:
        yield FileFinder(case, Cache(Path(cache)))


def evaluator_of(files: FileFinder, inputs: Sequence[Tensor]) -> Evaluator:
    """Assemble the model as a test would, so that the references hold for what gets run."""
    model = files.case.onnx_model(files)
    graph = read_graph(model.bare_graph or model.path)
    weights = load_file(str(model.weights.source)) if model.weights else {}
    arguments = [*inputs, *(weights[info.name] for info in graph.graph.input[len(inputs) :])]
    return Evaluator(files.locate(str(files.case.onnx)), graph, arguments)
