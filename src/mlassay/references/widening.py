"""Rewriting a model to compute the same function in wider arithmetic."""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from mlassay.graphs.onnx_builder import Rewriter
from mlassay.graphs.onnx_graphs import attribute_of, element_type, graphs_in, nodes_in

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


def widened(model: ModelProto, wider: Mapping[int, int]) -> ModelProto:
    """Replace float types by wider ones. A Cast to f16 or bf16 still rounds: it is meant to."""
    copy = ModelProto()
    copy.CopyFrom(model)
    for graph in list(graphs_in(copy.graph)):
        for info in [*graph.input, *graph.value_info, *graph.output]:
            if (code := info.type.tensor_type.elem_type) in wider:
                info.type.tensor_type.elem_type = wider[code]
        for tensor in graph.initializer:
            _widen_tensor(tensor, wider)
        for place in reversed(range(len(graph.node))):
            _widen_node(graph, place, wider)
    return copy


def without_saturation(model: ModelProto) -> ModelProto:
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
        rounding = NodeProto()
        rounding.CopyFrom(node)
        rounding.name = ""
        rounding.output[0] = node.input[0] = f"{node.output[0]}.narrow{len(graph.node)}"
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES:
            attribute.i = wider.get(attribute.i, attribute.i)
        if attribute.HasField("t"):
            _widen_tensor(attribute.t, wider)
    if rounding is not None:
        graph.node.insert(place, rounding)
