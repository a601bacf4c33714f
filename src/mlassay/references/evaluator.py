"""Evaluating an ONNX model in two independent engines, in its own types or in wider ones."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.checker import ValidationError
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_gru, op_lstm, op_rnn
from onnx.shape_inference import InferenceError
from onnx.version_converter import ConvertError

from mlassay.errors import BadFileError
from mlassay.graphs.onnx_builder import Rewriter
from mlassay.graphs.onnx_graphs import (
    attribute_of,
    declarations,
    dimensions,
    element_type,
    graphs_in,
    nodes_in,
    opset_of,
)
from mlassay.numerics.element_types import Tensor

NamedTensors = dict[str, Tensor]
"""By name."""


NARROW_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
TO_F32: Mapping[int, int] = dict.fromkeys(NARROW_TYPES, TensorProto.FLOAT)
TO_F64: Mapping[int, int] = dict.fromkeys((*NARROW_TYPES, TensorProto.FLOAT), TensorProto.DOUBLE)

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# The places, among an integer product's inputs, of an operand and of its zero point.
_DATA_INPUTS = (0, 2)
_WEIGHT_INPUTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
}
_ONLY_FATAL = 4
_MOST_IN_NUMPY = 300_000_000
"""Elements, of weights and results. ONNX's evaluator holds them all at once."""
_EVALUATORS_OPSET = 18
"""ONNX's evaluator gives several older operators their newer meaning."""


class EvaluationError(BadFileError):
    """An engine cannot load or run a graph."""


@contextmanager
def refusing_invalid_graphs(origin: Path) -> Iterator[None]:
    """ONNX's own tools, which infer types and inline functions, reject some graphs outright."""
    try:
        yield
    except (InferenceError, ValidationError) as error:
        raise EvaluationError(f"{origin} is not a valid ONNX model: {error}") from error


@dataclass(frozen=True)
class Engine:
    """One implementation of ONNX's operators."""

    key: str
    """Its name for --trust."""
    title: str
    version: str
    load: Callable[[ModelProto], Any]
    """Returns a session, which has the method `run(output_names, feeds)`."""


def onnxruntime_session(model: ModelProto, data_folder: Path | None = None) -> Any:
    """Run the graph as it is written: fused kernels would round in their own ways."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if data_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(data_folder))
    content = _without_saturation(model).SerializeToString()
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


def _refusing_what_it_ignores(name: str, operator: Any, gates: Sequence[str]) -> type[OpRun]:
    """ONNX's recurrent operators take several settings, and compute as if they were not given.

    `gates` are the activations that the operator always uses, if it reads none from the node.
    """

    def run(self: Any, x: Tensor, *inputs: Any, **attributes: Any) -> Any:
        ignored = [key for key in ("clip", "input_forget") if attributes.get(key)]
        lengths = inputs[3] if len(inputs) > 3 else None
        if lengths is not None and (lengths != x.shape[attributes.get("layout") or 0]).any():
            ignored.append("sequence_lens")
        given = list(attributes.get("activations") or gates)
        if gates and given not in ([*gates], [*gates, *gates]):
            ignored.append("activations")
        if ignored:
            raise NotImplementedError(f"its {name} ignores {' and '.join(ignored)}")
        return operator._run(self, x, *inputs, **attributes)

    return type(name, (operator,), {"op_domain": "", "_run": run})


_OWN_OPERATORS: list[type[OpRun]] = [
    RandomUniformLike,
    _refusing_what_it_ignores("LSTM", op_lstm.LSTM, ("Sigmoid", "Tanh", "Tanh")),
    _refusing_what_it_ignores("GRU", op_gru.GRU, ("Sigmoid", "Tanh")),
    _refusing_what_it_ignores("RNN", op_rnn.RNN_14, ()),
]


def _numpy_session(model: ModelProto) -> Any:
    if (count := element_count(model)) > _MOST_IN_NUMPY:
        raise MemoryError(f"its values have {count:,} elements, over {_MOST_IN_NUMPY:,}")
    return ReferenceEvaluator(upgraded(model, _EVALUATORS_OPSET), new_ops=_OWN_OPERATORS)


ONNXRUNTIME = Engine("onnxruntime", "ONNX Runtime", onnxruntime.__version__, onnxruntime_session)
NUMPY = Engine("onnx", "ONNX's evaluator", onnx.__version__, _numpy_session)
ENGINES = (ONNXRUNTIME, NUMPY)


@dataclass(frozen=True)
class Evaluator:
    """A model with a value for each input. It also runs rewritten copies of that model."""

    origin: Path
    """How messages name it."""
    graph: ModelProto
    """Has no external data. Large weights are best made inputs, so that copies cost nothing."""
    arguments: Sequence[Tensor]

    def run(
        self, graph: ModelProto | None = None, times: int = 1, engine: Engine = ONNXRUNTIME
    ) -> list[NamedTensors]:
        return self.run_each(graph or self.graph, [()] * times, engine)

    def run_each(
        self, graph: ModelProto, samples: Sequence[Sequence[Tensor]], engine: Engine
    ) -> list[NamedTensors]:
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


def _feeds(graph: ModelProto, values: Sequence[Tensor]) -> NamedTensors:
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
    count = 0
    for graph in graphs_in(onnx.shape_inference.infer_shapes(model, data_prop=True).graph):
        for info in declarations(graph):
            count += math.prod(size for size in dimensions(info) if isinstance(size, int))
    return count


def widened(model: ModelProto, wider: Mapping[int, int]) -> ModelProto:
    """Replace float types by wider ones. A Cast to f16 or bf16 still rounds: it is meant to."""
    copy = deepcopy(model)
    for graph in list(graphs_in(copy.graph)):
        for info in declarations(graph):
            if (code := info.type.tensor_type.elem_type) in wider:
                info.type.tensor_type.elem_type = wider[code]
        for tensor in graph.initializer:
            _widen_tensor(tensor, wider)
        for place in reversed(range(len(graph.node))):
            _widen_node(graph, place, wider)
    return copy


def _without_saturation(model: ModelProto) -> ModelProto:
    """Make both operands of uint8 by int8 products unsigned, which leaves their results alone.

    On an x86 CPU without VNNI, ONNX Runtime sums pairs of such products in 16 bits, and saturates.
    It sums uint8 by uint8 products in 32 bits.
    """
    if not any(node.op_type in _WEIGHT_INPUTS for node in nodes_in(model.graph)):
        return model
    return _UnsignedOperands(model, "unsigned").rewritten()


class _UnsignedOperands(Rewriter):
    def write(self, node: NodeProto) -> None:
        if node.op_type in _WEIGHT_INPUTS:
            operands = _DATA_INPUTS, _WEIGHT_INPUTS[node.op_type]
            by_type = {self.types.get(node.input[places[0]]): places for places in operands}
            if by_type.keys() == {TensorProto.UINT8, TensorProto.INT8}:
                signed, point = by_type[TensorProto.INT8]
                node.input.extend([""] * (point + 1 - len(node.input)))
                node.input[point] = node.input[point] or self.build.constant(np.int8(0))
                for place in (signed, point):
                    node.input[place] = self._plus_128(node.input[place])
        super().write(node)

    def _plus_128(self, name: str) -> str:
        wide = self.build("Cast", name, to=TensorProto.INT32)
        return self.build("Cast", self.build("Add", wide, np.int32(128)), to=TensorProto.UINT8)


def _widen_tensor(tensor: TensorProto, wider: Mapping[int, int]) -> None:
    if tensor.data_type in wider:
        values = numpy_helper.to_array(tensor).astype(element_type(wider[tensor.data_type]))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _widen_node(graph: GraphProto, place: int, wider: Mapping[int, int]) -> None:
    node, rounding = graph.node[place], None
    if node.op_type == "Cast" and attribute_of(node, "to", 0) in NARROW_TYPES:
        rounding = deepcopy(node)
        rounding.name = ""
        rounding.output[0] = node.input[0] = f"{node.output[0]}.narrow{len(graph.node)}"
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES:
            attribute.i = wider.get(attribute.i, attribute.i)
        if attribute.HasField("t"):
            _widen_tensor(attribute.t, wider)
    if rounding is not None:
        graph.node.insert(place, rounding)
