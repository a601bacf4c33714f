"""A float model: the nodes that a config would quantize, and the values that pass through them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from mlassay.backends.interface import Int8Plan
from mlassay.cases.calibration import Sample
from mlassay.errors import UnfitError
from mlassay.graphs.onnx_builder import value_types
from mlassay.graphs.onnx_graphs import read_graph
from mlassay.numerics.element_types import Tensor
from mlassay.references.evaluator import upgraded
from mlassay.sensitivity.findings import OUTLIER_FACTOR, Role, TensorProfile

_OPSET_WITH_ROUND = 11
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_ONLY_FATAL = 4

Session = Callable[[Mapping[str, Tensor]], list[Tensor]]
"""Runs a graph, and returns its outputs in order."""


@dataclass(frozen=True)
class Extremes:
    """One tensor's values, summed up so that those of several samples can be added."""

    low: float = math.inf
    high: float = -math.inf
    squares: float = 0.0
    count: int = 0
    outliers: int = 0

    def including(self, tensor: Tensor) -> "Extremes":
        values = tensor[np.isfinite(tensor)].astype(np.float64)
        squares = float(np.square(values).sum())
        limit = OUTLIER_FACTOR * math.sqrt(squares / max(values.size, 1))
        return Extremes(
            float(values.min(initial=self.low)),
            float(values.max(initial=self.high)),
            self.squares + squares,
            self.count + values.size,
            self.outliers + int(np.count_nonzero(np.abs(values) > limit)),
        )

    @property
    def peak_to_rms(self) -> float:
        if not self.squares:
            return 0.0
        return max(-self.low, self.high) / math.sqrt(self.squares / self.count)


class FloatModel:
    """`nodes` holds those that the plan quantizes, by name. A nameless one goes by its result."""

    def __init__(self, path: Path, plan: Int8Plan) -> None:
        self.plan, self._path = plan, path
        self.proto = onnx.shape_inference.infer_shapes(
            upgraded(read_graph(path), _OPSET_WITH_ROUND)
        )
        graph = self.proto.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.types = value_types(graph)
        self.nodes = {
            name_of(node): node
            for node in graph.node
            if node.op_type in plan.operators
            and name_of(node) not in plan.float_nodes
            and self.rounded_by(node)
        }

    def rounded_by(self, node: NodeProto) -> list[str]:
        """Name the tensors that get int8 levels for this node. A bias is wide enough as it is."""
        names = list(node.input[:2] if node.op_type in _WITH_BIAS else node.input)
        if self.plan.rounds_in_place:
            names.append(node.output[0])
        return [name for name in dict.fromkeys(names) if self.types.get(name) in _FLOATS]

    def weight(self, name: str) -> Tensor:
        detached = TensorProto()  # Reading external data would put it into the graph.
        detached.CopyFrom(self.weights[name])
        return numpy_helper.to_array(detached, str(self._path.parent))

    def observe(self, samples: Sequence[Sample]) -> dict[str, Extremes]:
        """Run the samples, and sum up every tensor that is to be rounded."""
        names = {name for node in self.nodes.values() for name in self.rounded_by(node)}
        found = {name: Extremes() for name in names}
        for name in names & self.weights.keys():
            found[name] = found[name].including(self.weight(name))
        activations = sorted(names - self.weights.keys())
        session = self.session(self.copy(), activations)
        for sample in samples if activations else ():
            for name, values in zip(activations, session(sample), strict=True):
                found[name] = found[name].including(values)
        return found

    def profiles(self, node: NodeProto, seen: Mapping[str, Extremes]) -> list[TensorProfile]:
        profiles = [
            TensorProfile(
                name=name,
                role=self._role(name, node),
                low=seen[name].low,
                high=seen[name].high,
                peak_to_rms=seen[name].peak_to_rms,
                outlier_share=seen[name].outliers / max(seen[name].count, 1),
            )
            for name in self.rounded_by(node)
        ]
        return sorted(profiles, key=lambda profile: -profile.peak_to_rms)

    def copy(self) -> ModelProto:
        copy = ModelProto()
        copy.CopyFrom(self.proto)
        return copy

    def session(self, model: ModelProto, outputs: Iterable[str]) -> Session:
        """Load a changed copy, to run as it is written: fused kernels round in their own ways."""
        del model.graph.output[:]
        model.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _ONLY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self._path.parent)
        )
        refusal = f"ONNX Runtime, which simulates the nodes, cannot run {self._path}"
        try:
            loaded = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its many error classes share no other base.
            raise UnfitError(f"{refusal}: {error}") from error

        def run(inputs: Mapping[str, Tensor]) -> list[Tensor]:
            try:
                return list(loaded.run(None, inputs))
            except Exception as error:
                raise UnfitError(f"{refusal}: {error}") from error

        return run

    def _role(self, name: str, node: NodeProto) -> Role:
        if name in self.weights:
            return "weight"
        return "result" if name in node.output else "input"


def name_of(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output))
