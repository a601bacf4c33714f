"""Evaluating a case's ONNX model, and rewritten copies of it, in two independent engines."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import ModelProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.version_converter import ConvertError
from safetensors.numpy import load_file

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import CaseFile
from mlassay.cases.case_json import cases_of
from mlassay.cases.suite import Suite
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_graphs import dimensions, element_type, graphs_in, opset_of, read_graph
from mlassay.numerics.element_types import Tensor
from mlassay.references.widening import without_saturation
from mlassay.storage.cache import Cache

Outputs = dict[str, Tensor]
_ONLY_FATAL = 4
_MOST_IN_NUMPY = 300_000_000
"""Elements, of weights and results. ONNX's evaluator holds them all at once."""
_EVALUATORS_OPSET = 18
"""ONNX's evaluator gives several older operators their newer meaning."""


class EvaluationError(BadFileError):
    """An engine cannot load or run a graph."""


@dataclass(frozen=True)
class Engine:
    """One implementation of ONNX's operators."""

    key: str
    """Its name for --trust."""
    title: str
    version: str
    load: Callable[[ModelProto], Any]
    """Returns a session, which has the method `run(output_names, feeds)`."""


def _onnxruntime_session(model: ModelProto) -> Any:
    """Run the graph as it is written: fused kernels would round in their own ways."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    content = without_saturation(model).SerializeToString()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class RandomUniformLike(OpRun):
    """As in ONNX Runtime, each run goes on with the seed's stream. ONNX's own starts it again."""

    op_domain = ""

    def _run(self, like: Tensor, **attributes: Any) -> tuple[Tensor]:  # type: ignore[override,unused-ignore]
        if not hasattr(self, "_random"):
            seed = attributes["seed"]
            self._random = np.random.default_rng(None if seed is None else int(abs(seed)))
        dtype = element_type(attributes["dtype"]) if attributes["dtype"] else like.dtype
        values = self._random.uniform(attributes["low"], attributes["high"], like.shape)
        return (values.astype(dtype),)


def _numpy_session(model: ModelProto) -> Any:
    if (count := element_count(model)) > _MOST_IN_NUMPY:
        raise MemoryError(f"its values have {count:,} elements, over {_MOST_IN_NUMPY:,}")
    return ReferenceEvaluator(upgraded(model, _EVALUATORS_OPSET), new_ops=[RandomUniformLike])


ONNXRUNTIME = Engine("onnxruntime", "ONNX Runtime", onnxruntime.__version__, _onnxruntime_session)
NUMPY = Engine("onnx", "ONNX's evaluator", onnx.__version__, _numpy_session)
ENGINES = (ONNXRUNTIME, NUMPY)


@dataclass(frozen=True)
class Evaluator:
    """A graph that takes its large weights as inputs, so that copies of it cost nothing."""

    origin: Path
    graph: ModelProto
    arguments: Sequence[Tensor]

    def run(
        self, graph: ModelProto | None = None, times: int = 1, engine: Engine = ONNXRUNTIME
    ) -> list[Outputs]:
        return self.run_each(graph or self.graph, [()] * times, engine)

    def run_each(
        self, graph: ModelProto, samples: Sequence[Sequence[Tensor]], engine: Engine
    ) -> list[Outputs]:
        """Run once for each sample, which replaces the first of the arguments."""
        names = [info.name for info in graph.graph.output]
        own, runs = _feeds(graph, self.arguments), []
        try:
            session = engine.load(graph)
            for sample in samples:
                with np.errstate(all="ignore"):
                    results = session.run(names, own | _feeds(graph, sample))
                tensors = [np.asarray(r) if isinstance(r, np.generic) else r for r in results]
                runs.append(dict(zip(names, tensors, strict=True)))
        except Exception as error:  # Their many error classes share no other base.
            raise EvaluationError(f"{engine.title} cannot run {self.origin}: {error}") from error
        return runs

    @cached_property
    def output_types(self) -> dict[str, np.dtype[Any]]:
        outputs = self.graph.graph.output
        return {info.name: element_type(info.type.tensor_type.elem_type) for info in outputs}


def _feeds(graph: ModelProto, values: Sequence[Tensor]) -> Outputs:
    """Convert the values to the graph's types, which may have been widened."""
    return {
        info.name: value.astype(element_type(info.type.tensor_type.elem_type), copy=False)
        for info, value in zip(graph.graph.input, values, strict=False)
    }


def upgraded(model: ModelProto, opset: int) -> ModelProto:
    """Inline the model's functions, and raise its opset to this one if ONNX's converter can."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if opset_of(model) < opset:
        with suppress(ConvertError, RuntimeError):
            model = onnx.version_converter.convert_version(model, opset)
    return model


def element_count(model: ModelProto) -> int:
    """Estimate the work of a run by the elements of all values. An unknown size counts as 1."""
    graphs = graphs_in(onnx.shape_inference.infer_shapes(model, data_prop=True).graph)
    infos = [info for graph in graphs for info in [*graph.input, *graph.value_info, *graph.output]]
    return sum(math.prod(s for s in dimensions(info) if isinstance(s, int)) for info in infos)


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
