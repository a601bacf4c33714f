"""What a back end must know of an ONNX model without running it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlassay.errors import BadFileError
from mlassay.numerics.element_types import Tensor, describe, type_name

if TYPE_CHECKING:
    from onnx import ValueInfoProto


@dataclass(frozen=True)
class GraphInput:
    dtype: str
    shape: tuple[int | None, ...] | None
    """None for a dynamic dimension, or for an unknown rank."""

    @property
    def has_fixed_elements(self) -> bool:
        """Tell whether it is neither dynamic nor empty."""
        return self.shape is not None and all(self.shape)

    def takes(self, value: Tensor) -> bool:
        shape = value.shape if self.shape is None else self.shape
        fits = len(shape) == value.ndim and all(
            size in (None, given) for size, given in zip(shape, value.shape, strict=True)
        )
        return fits and type_name(value.dtype) == self.dtype


@dataclass(frozen=True)
class Outline:
    inputs: Mapping[str, GraphInput]
    outputs: tuple[str, ...]
    operators: frozenset[str]
    data_files: tuple[Path, ...]

    def check_inputs(self, values: Mapping[str, Tensor], origin: str) -> None:
        for name, declared in self.inputs.items():
            if name not in values:
                raise BadFileError(f"{origin} lacks the model's input '{name}'")
            if not declared.takes(value := values[name]):
                raise BadFileError(
                    f"{origin} gives '{name}' as {describe(value.shape, value.dtype)}, but the "
                    f"model takes {declared.dtype} {list(declared.shape or ())}"
                )
        for name in values.keys() - self.inputs.keys():
            raise BadFileError(f"{origin} gives '{name}', which the model does not take")


def read_outline(path: Path) -> Outline:
    from mlassay.graphs.onnx_graphs import external_locations, graphs_in, read_graph

    model = read_graph(path)
    owners = [*graphs_in(model.graph), *model.functions]
    return Outline(
        {info.name: _graph_input(info, path) for info in model.graph.input},
        tuple(info.name for info in model.graph.output),
        frozenset(node.op_type for owner in owners for node in owner.node),  # type: ignore[attr-defined,unused-ignore]
        tuple(path.parent / name for name in external_locations(model)),
    )


def _graph_input(info: "ValueInfoProto", path: Path) -> GraphInput:
    from mlassay.graphs.onnx_graphs import dimensions, element_type

    kind = info.type.tensor_type
    if not kind.elem_type:
        raise BadFileError(f"{path}: the input '{info.name}' is not a tensor")
    shape = tuple(size if isinstance(size, int) else None for size in dimensions(info))
    dtype = type_name(element_type(kind.elem_type))
    return GraphInput(dtype, shape if kind.HasField("shape") else None)
