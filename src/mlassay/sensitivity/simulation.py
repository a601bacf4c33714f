"""A model in which each node can be switched between float and int8, without loading it again.

Every tensor that the config would quantize passes through an `If`, which either rounds it to its
int8 levels or hands it on. A trial then costs one inference, where the stack's own quantizer would
take seconds.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from mlassay.backends.interface import Range
from mlassay.cases.calibration import Sample
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.graphs.onnx_graphs import attribute_of
from mlassay.numerics.element_types import Tensor
from mlassay.sensitivity.findings import OutputCost, cost_of, worst_error
from mlassay.sensitivity.model import FloatModel, name_of

_LOWEST, _HIGHEST = -128, 127
_SMALLEST_SCALE = np.finfo(np.float32).tiny


@dataclass(frozen=True)
class Levels:
    """The values that a tensor can take in int8: `scale` times each of 256 integers."""

    scale: Tensor
    lowest: float = _LOWEST


@dataclass(frozen=True)
class _Switch:
    """Rounds one tensor. It is on when any of its nodes is in int8."""

    input: str
    output: str
    nodes: set[str]


class Simulation:
    def __init__(
        self, model: FloatModel, ranges: Mapping[str, Range], inputs: Sample, outputs: list[str]
    ) -> None:
        """Errors are those of `outputs` on `inputs`, against the model in float."""
        self._model, self._ranges, self._inputs, self._outputs = model, ranges, inputs, outputs
        self._switches: dict[tuple[str, str | None], _Switch] = {}
        self._known: dict[frozenset[str], list[OutputCost]] = {}
        copy = model.copy()
        nodes, build = list(copy.graph.node), GraphBuilder(copy.graph, "mlassay.switch.")
        for name, node in model.nodes.items():
            for tensor in model.rounded_by(node):
                key = self._key(tensor, name)
                if key not in self._switches:
                    self._switches[key] = _add_switch(
                        build, tensor, model.types[tensor], self._levels(tensor, node)
                    )
                self._switches[key].nodes.add(name)
        for node in nodes:
            node.input[:] = [self._as_read(tensor, name_of(node)) for tensor in node.input]
        self._session = model.session(copy, [self._as_read(name, None) for name in outputs])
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
        positions = {
            switch.input: np.array(not switch.nodes.isdisjoint(in_int8))
            for switch in self._switches.values()
        }
        return self._session(self._inputs | positions)

    def _key(self, tensor: str, reader: str | None) -> tuple[str, str | None]:
        return tensor, None if self._model.plan.rounds_in_place else reader

    def _as_read(self, tensor: str, reader: str | None) -> str:
        switch = self._switches.get(self._key(tensor, reader))
        return switch.output if switch else tensor

    def _levels(self, tensor: str, node: NodeProto) -> Levels:
        plan = self._model.plan
        if tensor in self._model.weights:
            magnitudes = np.abs(self._model.weight(tensor))
            channel = _channel_axis(node) if plan.per_channel else None
            axes = tuple(axis for axis in range(magnitudes.ndim) if axis != channel)
            return Levels(_scale(magnitudes.max(axes, keepdims=True, initial=0), _HIGHEST))
        low, high = self._ranges[tensor]
        low, high = min(low, 0), max(high, 0)
        if plan.symmetric:
            return Levels(_scale(max(-low, high), _HIGHEST))
        scale = _scale(high - low, _HIGHEST - _LOWEST)
        return Levels(scale, round(low / float(scale)))


def _scale(span: Tensor | float, steps: int) -> Tensor:
    return np.asarray(np.maximum(np.asarray(span, np.float32) / steps, _SMALLEST_SCALE))


def _channel_axis(node: NodeProto) -> int:
    """Return the axis of a node's weight along which its output channels lie."""
    transposed = attribute_of(node, "transB", 0)
    return 0 if node.op_type == "Conv" or transposed else 1


def _add_switch(build: GraphBuilder, tensor: str, dtype: int, levels: Levels) -> _Switch:
    position = build.fresh_name()
    build.graph.input.append(helper.make_tensor_value_info(position, TensorProto.BOOL, ()))
    on = GraphBuilder(GraphProto(name="int8"), f"{position}.on.")
    steps = on("Round", on("Div", on("Cast", tensor, to=TensorProto.FLOAT), levels.scale))
    ends = np.float32(levels.lowest), np.float32(levels.lowest + _HIGHEST - _LOWEST)
    rounded = on("Cast", on("Mul", on("Clip", steps, *ends), levels.scale), to=dtype)
    on.graph.output.append(helper.make_tensor_value_info(rounded, dtype, None))
    off = GraphBuilder(GraphProto(name="float"), f"{position}.off.")
    off.graph.output.append(helper.make_tensor_value_info(off("Identity", tensor), dtype, None))
    output = build("If", position, then_branch=on.graph, else_branch=off.graph)
    return _Switch(position, output, set())
