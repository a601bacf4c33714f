"""Reading an ONNX model as a graph, and making graphs of its pieces."""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mlassay.graphs import onnx_graphs
from mlassay.graphs.network import Cut, Network, Node, Parts
from mlassay.numerics.element_types import Tensor, type_name
from mlassay.numerics.tensor_type import DYNAMIC, TensorType

_READ_ONLY_SHAPES = ("Shape", "Size")
_MAKE_NO_TENSOR = (
    "Optional",
    "SequenceConstruct",
    "SequenceErase",
    "SequenceInsert",
    "SequenceMap",
    "SplitToSequence",
)


class OnnxGraph:
    def __init__(self, path: Path) -> None:
        self.path, self._model = path, onnx_graphs.read_graph(path)
        graph = self._model.graph
        self._nodes = list(graph.node)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [info.name for info in graph.input if info.name not in self._constants]
        known = {*inputs, *self._constants}
        for node in self._nodes:
            known.update(filter(None, node.output))
        nodes = [self._node(node, known) for node in self._nodes]
        self.network = Network(nodes, inputs, [info.name for info in graph.output], self._types())

    def has_nodes_of(self, other: "OnnxGraph") -> bool:
        def outline(graph: OnnxGraph) -> list[object]:
            return [(list(node.input), list(node.output)) for node in graph._nodes]

        return outline(self) == outline(other)

    def _node(self, node: NodeProto, known: set[str]) -> Node:
        reads = tuple(name for name in _names_read(node) if name in known)
        constants = (self._constants[name] for name in reads if name in self._constants)
        return Node(
            node.op_type,
            f"'{node.name or node.output[0]}'",
            reads,
            tuple(filter(None, node.output)),
            # Integers are shapes and axes, unless they are quantized.
            tuple(t.name for t in constants if t.dims and t.data_type != TensorProto.INT64),
            reads_only_shapes=node.op_type in _READ_ONLY_SHAPES,
            can_end_a_piece=node.op_type not in _MAKE_NO_TENSOR,
        )

    def _types(self) -> dict[str, TensorType]:
        def element(code: int) -> str:
            return type_name(onnx_graphs.element_type(code))

        graph = self._model.graph
        types = {t.name: TensorType(tuple(t.dims), element(t.data_type)) for t in graph.initializer}
        for info in onnx_graphs.declarations(graph):
            if (tensor := info.type.tensor_type).elem_type and tensor.HasField("shape"):
                shape = tuple(size.dim_value or DYNAMIC for size in tensor.shape.dim)
                types[info.name] = TensorType(shape, element(tensor.elem_type))
        return types

    def piece(
        self, cut: Cut, parts: Parts, values: Mapping[str, Tensor]
    ) -> tuple[ModelProto, list[Tensor]]:
        """Return the piece with its arguments: its inputs, then its external weights."""
        constants = [self._constants[name] for name in parts.constants]
        external = [t for t in constants if t.data_location == TensorProto.EXTERNAL]
        arguments = {name: values[name] for name in parts.inputs}
        arguments |= {tensor.name: self._weight(tensor) for tensor in external}
        made = set(self.network.results_of(parts.nodes)) - set(cut.outputs)
        graph = helper.make_graph(
            [self._nodes[index] for index in parts.nodes],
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
        return model, list(arguments.values())

    def pointing_at_weights(self, piece: ModelProto) -> ModelProto:
        """Return the piece with its weights as external data, where the model's own are."""
        model = copy.deepcopy(piece)
        graph = model.graph
        graph.initializer.extend(
            self._constants[x.name] for x in graph.input if x.name in self._constants
        )
        onnx_graphs.keep_only(graph.input, [x.name not in self._constants for x in graph.input])
        return model

    def _weight(self, tensor: TensorProto) -> Tensor:
        where, dtype = onnx_graphs.external_data(tensor), onnx_graphs.element_type(tensor.data_type)
        file, offset = self.path.parent / where["location"], int(where.get("offset", 0))
        return np.memmap(file, dtype, "r", offset, tuple(tensor.dims))


def declaration(name: str, value: Tensor) -> ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, code, value.shape)


def _names_read(node: NodeProto) -> list[str]:
    """The body of a loop or a branch reads the outer graph's values without declaring them."""
    names = list(node.input)
    for body in onnx_graphs.bodies_of(node):
        for inner in body.node:
            names += _names_read(inner)
        names += [info.name for info in body.output]
    return list(dict.fromkeys(names))
