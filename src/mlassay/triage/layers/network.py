"""An ONNX model as layers that can be cut out.

A layer is a node that computes from the model's inputs. The other nodes work on constants or on
shapes alone, and each piece takes along those that it needs.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mlassay.export.onnx.evaluator import Evaluator
from mlassay.numerics.element_types import Tensor
from mlassay.tensors import onnx_graphs

_READS_ONLY_A_SHAPE = ("Shape", "Size")


@dataclass(frozen=True)
class Cut:
    layers: tuple[int, ...]
    """By their places in the graph."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Parts:
    """All that a cut needs."""

    nodes: list[int]
    constants: list[str]
    inputs: list[str]
    folded: list[str]
    """Shapes of values that the piece lacks. As inputs, they would make its own shapes dynamic."""


class Network:
    def __init__(self, path: Path) -> None:
        self.path, self._model = path, onnx_graphs.read_graph(path)
        graph = self._model.graph
        self.nodes = list(graph.node)
        self.maker = {name: i for i, node in enumerate(self.nodes) for name in node.output if name}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [info.name for info in graph.input]
        self.outputs = [info.name for info in graph.output]
        known = {*self.maker, *self.constants, *self.inputs}
        self.reads = [[name for name in _names_read(node) if name in known] for node in self.nodes]
        self.layers: list[int] = []
        self._varying = set(self.inputs)
        for index, node in enumerate(self.nodes):
            if node.op_type not in _READS_ONLY_A_SHAPE and self._varying & set(self.reads[index]):
                self.layers.append(index)
                self._varying.update(node.output)

    def has_nodes_of(self, other: "Network") -> bool:
        def outline(network: Network) -> list[object]:
            return [(node.op_type, list(node.input), list(node.output)) for node in network.nodes]

        return outline(self) == outline(other)

    def behind(
        self,
        names: Iterable[str],
        within: Collection[int] | None = None,
        given: Collection[str] = (),
    ) -> list[int]:
        """Return the layers that these values come from, the nearest first."""
        layers = set(self.layers if within is None else within)
        found: dict[int, None] = {}
        queue = list(names)
        for name in queue:
            index = self.maker.get(name)
            if index is None or index in found or name in given:
                continue
            if index in layers or name not in self._varying:
                found[index] = None
                queue += self.reads[index]
        return [index for index in found if index in layers]

    def used_outputs(self, layers: Collection[int], *, only_outside: bool) -> tuple[str, ...]:
        inside = set(layers) if only_outside else set()
        read = {
            name for index, names in enumerate(self.reads) if index not in inside for name in names
        }
        wanted = read | set(self.outputs)
        return tuple(
            name for index in layers for name in self.nodes[index].output if name in wanted
        )

    def parts(self, cut: Cut, *, fold: bool = True) -> Parts:
        direct = {name for index in cut.layers for name in self.reads[index]}
        at_hand = {*direct, *self.inputs, *(n for i in cut.layers for n in self.nodes[i].output)}
        nodes, parts = set(cut.layers), Parts([], [], [], [])
        queue, seen = [*sorted(direct), *cut.outputs], set()
        for name in queue:
            index = self.maker.get(name)
            if name in seen or index in nodes:
                continue
            seen.add(name)
            if name in self._varying:
                parts.inputs.append(name)
            elif index is None:
                parts.constants.append(name)
            elif fold and any(n in self._varying and n not in at_hand for n in self.reads[index]):
                parts.folded.append(name)
            else:
                nodes.add(index)
                queue += self.reads[index]
        parts.nodes.extend(sorted(nodes))
        return parts

    def piece(self, cut: Cut, parts: Parts, values: Mapping[str, Tensor]) -> Evaluator:
        """Return the piece with its arguments: its inputs, then its external weights."""
        constants = [self.constants[name] for name in parts.constants]
        external = [t for t in constants if t.data_location == TensorProto.EXTERNAL]
        arguments = {name: values[name] for name in parts.inputs}
        arguments |= {tensor.name: self._weight(tensor) for tensor in external}
        made = {name for index in parts.nodes for name in self.nodes[index].output} - {*cut.outputs}
        graph = helper.make_graph(
            [self.nodes[index] for index in parts.nodes],
            "main",
            [declaration(name, value) for name, value in arguments.items()],
            [ValueInfoProto(name=name) for name in cut.outputs],
            [tensor for tensor in constants if tensor.name not in arguments]
            + [numpy_helper.from_array(values[name], name) for name in parts.folded],
            value_info=[info for info in self._model.graph.value_info if info.name in made],
        )
        model = ModelProto(
            ir_version=self._model.ir_version,
            opset_import=self._model.opset_import,
            functions=self._model.functions,
            graph=graph,
        )
        return Evaluator(self.path, model, list(arguments.values()))

    def _weight(self, tensor: TensorProto) -> Tensor:
        where, dtype = onnx_graphs.external_data(tensor), onnx_graphs.element_type(tensor.data_type)
        file, offset = self.path.parent / where["location"], int(where.get("offset", 0))
        return np.memmap(file, dtype, "r", offset, tuple(tensor.dims))


def declaration(name: str, value: Tensor) -> ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, code, value.shape)


def _names_read(node: NodeProto) -> list[str]:
    """The body of a loop or a branch reads the outer graph's values without declaring them."""
    bodies = list(onnx_graphs.graphs_in(helper.make_graph([node], "", [], [])))[1:]
    inner = [name for body in bodies for member in body.node for name in member.input]
    returned = [info.name for body in bodies for info in body.output]
    return list(dict.fromkeys([*node.input, *inner, *returned]))
