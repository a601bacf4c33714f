"""Reading an ONNX graph without its external data, and fixing its shapes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from mlassay.errors import BadFileError
from mlassay.numerics.element_types import type_name
from mlassay.numerics.tensor_type import DYNAMIC, TensorType

# Before this version every initializer had to be an input too.
_INITIALIZERS_APART = 4

Dimension = int | str | None
"""A size, the name of a dynamic one, or None for one that has no name."""


def read_graph(path: Path) -> ModelProto:
    """Read the model. Inputs that only restate an initializer are dropped.

    A vendor's domain that it uses without importing it is imported, as ONNX Runtime does.
    """
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise BadFileError(f"{path} is corrupt, or is not an ONNX model: {error}") from error
    if not (model.graph.output and model.opset_import):
        raise BadFileError(f"{path} is corrupt, or is not an ONNX model: it has no whole graph")
    constant = {tensor.name for tensor in model.graph.initializer}
    keep_only(model.graph.input, [info.name not in constant for info in model.graph.input])
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART)
    imported = {"", *(opset.domain for opset in model.opset_import)}
    for domain in sorted({node.domain for node in nodes_in(model.graph)} - imported):
        model.opset_import.add(domain=domain, version=opset_of(model) if domain == "ai.onnx" else 1)
    return model


def keep_only(repeated: Any, wanted: Sequence[bool]) -> None:
    """Filter a repeated field in place, which copies none of its tensors."""
    for index in reversed(range(len(wanted))):
        if not wanted[index]:
            del repeated[index]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for body in bodies_of(node):
            yield from graphs_in(body)


def bodies_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    for part in graphs_in(graph):
        yield from part.node


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield the nodes of the graph, of its bodies, and of the model's functions."""
    yield from nodes_in(model.graph)
    for function in model.functions:
        yield from function.node


def declarations(graph: GraphProto) -> list[ValueInfoProto]:
    return [*graph.input, *graph.value_info, *graph.output]


def value_types(graph: GraphProto) -> dict[str, int]:
    """Return the element type of each value that the graph declares."""
    types = {info.name: info.type.tensor_type.elem_type for info in declarations(graph)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def set_outputs(model: ModelProto, names: Iterable[str]) -> None:
    """Make the model return these values, and leave their types to the engine."""
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=name) for name in names)


def attribute_of(node: NodeProto, name: str, default: Any) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            return onnx.helper.get_attribute_value(attribute)
    return default


def opset_of(model: ModelProto) -> int:
    """Return the version of the standard operators, or 0 for a model that imports none."""
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def external_tensors(model: ModelProto) -> list[TensorProto]:
    tensors: list[TensorProto] = []
    for graph in graphs_in(model.graph):
        tensors += graph.initializer
    for node in all_nodes(model):
        tensors += [attribute.t for attribute in node.attribute]
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def external_data(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def external_locations(model: ModelProto) -> list[str]:
    return sorted({external_data(tensor).get("location", "") for tensor in external_tensors(model)})


def point_at(tensor: TensorProto, /, **external: object) -> None:
    """Make the tensor an external one, with these keys."""
    tensor.CopyFrom(TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in external.items():
        tensor.external_data.add(key=key, value=str(value))


def element_type(code: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def dimensions(info: ValueInfoProto) -> list[Dimension]:
    # Some exporters write -1 for a dynamic dimension.
    sizes: list[Dimension] = []
    for dim in info.type.tensor_type.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            sizes.append(dim.dim_value)
        else:
            sizes.append(dim.dim_param or None)
    return sizes


def declared_type(info: ValueInfoProto) -> TensorType | None:
    """Return None for a value that is not a tensor."""
    tensor = info.type.tensor_type
    if not tensor.elem_type:
        return None
    dtype = type_name(element_type(tensor.elem_type))
    if not tensor.HasField("shape"):
        return TensorType(None, dtype)
    return TensorType(tuple(DYNAMIC if size is None else size for size in dimensions(info)), dtype)


def fix_shapes(
    model: ModelProto,
    inputs: Mapping[str, TensorType],
    outputs: Mapping[str, TensorType],
    origin: Path,
) -> None:
    """Give the graph the shapes of these inputs and outputs, and forget other dynamic ones."""
    graph = model.graph
    taken = [info.name for info in graph.input]
    if sorted(inputs) != sorted(taken):
        raise BadFileError(f"{origin} takes the inputs {taken}, but the case gives {list(inputs)}")
    for info in graph.input:
        declared, given = declared_type(info), inputs[info.name]
        if declared is None:
            raise BadFileError(f"{origin}: the input '{info.name}' is not a tensor")
        declared.require(given, info.name, origin)
        _set_shape(info, given)
    for info in graph.output:
        if info.name in outputs:
            _set_shape(info, outputs[info.name])
    keep_only(graph.value_info, [_is_static(info) for info in graph.value_info])


def _set_shape(info: ValueInfoProto, given: TensorType) -> None:
    code = info.type.tensor_type.elem_type
    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, given.shape))


def _is_static(info: ValueInfoProto) -> bool:
    return all(isinstance(size, int) for size in dimensions(info))
