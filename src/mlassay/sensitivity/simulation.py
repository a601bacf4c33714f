"""A model in which each node can be switched between float and int8, without loading it again.

`FloatModel` finds the nodes that a config would quantize, and measures their tensors. In a
`Simulation` each such tensor passes through an `If`, which either rounds it to its int8 levels or
hands it on. A trial then costs one inference, where the stack's own quantizer would take seconds.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from mlassay.backends.interface import Int8Plan, Range
from mlassay.cases.calibration import Sample
from mlassay.errors import UnfitError
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.graphs.onnx_graphs import attribute_of, read_graph, set_outputs, value_types
from mlassay.numerics.element_types import Tensor
from mlassay.references.evaluator import onnxruntime_session, upgraded
from mlassay.references.int8 import Int8Rewriter, Levels, write_rounding
from mlassay.sensitivity.findings import (
    OUTLIER_FACTOR,
    OutputCost,
    Role,
    TensorProfile,
    cost_of,
    worst_error,
)

_OPSET_WITH_ROUND = 11
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")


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
        self.nodes: dict[str, NodeProto] = {}
        for node in graph.node:
            is_chosen = node.op_type in plan.operators and _name_of(node) not in plan.float_nodes
            if is_chosen and self.rounded_by(node):
                self.nodes[_name_of(node)] = node

    def rounded_by(self, node: NodeProto) -> list[str]:
        """Name the tensors that get int8 levels for this node. A bias is wide enough as it is."""
        names = list(node.input[:2] if node.op_type in _WITH_BIAS else node.input)
        if self.plan.rounds_in_place:
            names.append(node.output[0])
        return [name for name in dict.fromkeys(names) if self.types.get(name) in _FLOATS]

    def weight(self, name: str) -> Tensor:
        detached = deepcopy(self.weights[name])  # Reading external data would put it in the graph.
        return numpy_helper.to_array(detached, str(self._path.parent))

    def observe(self, samples: Sequence[Sample]) -> dict[str, Extremes]:
        """Run the samples, and sum up every tensor that is to be rounded."""
        names: set[str] = set()
        for node in self.nodes.values():
            names.update(self.rounded_by(node))
        found = {name: Extremes() for name in names}
        for name in names & self.weights.keys():
            found[name] = found[name].including(self.weight(name))
        activations = sorted(names - self.weights.keys())
        if not activations:
            return found
        session = self.session(deepcopy(self.proto), activations)
        for sample in samples:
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

    def session(
        self, model: ModelProto, outputs: Iterable[str]
    ) -> Callable[[Sample], list[Tensor]]:
        """Load a changed copy. Return a function that runs it and gives these outputs in order."""
        set_outputs(model, outputs)
        with self._refusing():
            loaded = onnxruntime_session(model, self._path.parent)

        def run(inputs: Sample) -> list[Tensor]:
            with self._refusing():
                return list(loaded.run(None, inputs))

        return run

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its many error classes share no other base.
            raise UnfitError(
                f"ONNX Runtime, which simulates the nodes, cannot run {self._path}: {error}"
            ) from error

    def _role(self, name: str, node: NodeProto) -> Role:
        if name in self.weights:
            return "weight"
        return "result" if name in node.output else "input"


def _name_of(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output))


class Simulation:
    """Loads the model once with its switches. Each set of int8 nodes then runs at most once."""

    def __init__(
        self, model: FloatModel, ranges: Mapping[str, Range], inputs: Sample, outputs: list[str]
    ) -> None:
        """Errors are those of `outputs` on `inputs`, against the model in float."""
        self._inputs, self._outputs = inputs, outputs
        self._known: dict[frozenset[str], list[OutputCost]] = {}
        rewriter = _Switches(model, ranges)
        self._session = model.session(rewriter.rewritten(), outputs)
        self._switches = rewriter.switches
        self._exact = self._run(())

    def costs(self, in_int8: Collection[str]) -> list[OutputCost]:
        """Return the outputs' errors with these nodes in int8 and all others in float."""
        key = frozenset(in_int8)
        if key not in self._known:
            self._known[key] = list(map(cost_of, self._outputs, self._run(key), self._exact))
        return self._known[key]

    def error(self, in_int8: Collection[str]) -> float:
        return worst_error(self.costs(in_int8))

    def _run(self, in_int8: Collection[str]) -> list[Tensor]:
        feeds = dict(self._inputs)
        for switch, nodes in self._switches.items():
            feeds[switch] = np.array(not nodes.isdisjoint(in_int8))
        return self._session(feeds)


class _Switches(Int8Rewriter):
    """Puts each rounding in an `If`, whose condition is a new input of the graph."""

    def __init__(self, model: FloatModel, ranges: Mapping[str, Range]) -> None:
        super().__init__(model.proto, "switch")
        self._float, self._ranges = model, ranges
        self.switches: dict[str, set[str]] = {}
        """For each new input, the nodes of which any turns it on by being in int8."""
        self._users: dict[str, list[str]] = {}
        for name, node in model.nodes.items():
            for tensor in model.rounded_by(node):
                self._users.setdefault(tensor, []).append(name)

    def rounded_operands(self, node: NodeProto) -> Sequence[int]:
        if self._float.plan.rounds_in_place or self._float.nodes.get(_name_of(node)) != node:
            return ()
        rounded = self._float.rounded_by(node)
        return [place for place, name in enumerate(node.input) if name in rounded]

    def is_rounded_for_all(self, tensor: str, maker: NodeProto | None) -> bool:
        return self._float.plan.rounds_in_place and tensor in self._users

    def rounded(self, value: str, tensor: str, reader: NodeProto | None) -> str:
        users = [_name_of(reader)] if reader else self._users[tensor]
        levels = self._levels(tensor, self._float.nodes[users[0]])
        switch, dtype = self.build.fresh_name(), self._float.types[tensor]
        self.switches[switch] = set(users)
        self.build.graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, ()))
        on = GraphBuilder(GraphProto(name="int8"), f"{switch}.on.")
        wide = on("Cast", value, to=TensorProto.FLOAT)
        rounded = on("Cast", write_rounding(on, wide, levels.scale, levels.ends), to=dtype)
        on.graph.output.append(helper.make_tensor_value_info(rounded, dtype, None))
        off = GraphBuilder(GraphProto(name="float"), f"{switch}.off.")
        off.graph.output.append(helper.make_tensor_value_info(off("Identity", value), dtype, None))
        return self.build("If", switch, then_branch=on.graph, else_branch=off.graph)

    def _levels(self, tensor: str, node: NodeProto) -> Levels:
        plan = self._float.plan
        if tensor in self._float.weights:
            magnitudes = np.abs(self._float.weight(tensor))
            channel = _channel_axis(node) if plan.per_channel else None
            axes = tuple(axis for axis in range(magnitudes.ndim) if axis != channel)
            return Levels.symmetric(magnitudes.max(axes, keepdims=True, initial=0))
        low, high = self._ranges[tensor]
        low, high = min(low, 0), max(high, 0)
        if plan.symmetric:
            return Levels.symmetric(max(-low, high))
        return Levels.spanning(low, high)


def _channel_axis(node: NodeProto) -> int:
    """Return the axis of a node's weight along which its output channels lie."""
    transposed = attribute_of(node, "transB", 0)
    return 0 if node.op_type == "Conv" or transposed else 1
