"""What a back end must know of an ONNX model without running it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlassay.errors import BadFileError
from mlassay.numerics.element_types import Tensor, describe
from mlassay.numerics.tensor_type import TensorType


@dataclass(frozen=True)
class Outline:
    inputs: Mapping[str, TensorType]
    outputs: tuple[str, ...]
    operators: frozenset[str]
    data_files: tuple[Path, ...]
    output_types: tuple[TensorType | None, ...] = ()

    def check_inputs(self, values: Mapping[str, Tensor], origin: str) -> None:
        for name, declared in self.inputs.items():
            if name not in values:
                raise BadFileError(f"{origin} lacks the model's input '{name}'")
            if not declared.accepts(TensorType.of(value := values[name])):
                raise BadFileError(
                    f"{origin} gives '{name}' as {describe(value.shape, value.dtype)}, but the "
                    f"model takes {declared.dtype} {list(declared.dimensions)}"
                )
        for name in values.keys() - self.inputs.keys():
            raise BadFileError(f"{origin} gives '{name}', which the model does not take")


def read_outline(path: Path) -> Outline:
    from mlassay.graphs.onnx_graphs import all_nodes, declared_type, external_locations, read_graph

    model = read_graph(path)
    inputs = {}
    for info in model.graph.input:
        declared = declared_type(info)
        if declared is None:
            raise BadFileError(f"{path}: the input '{info.name}' is not a tensor")
        inputs[info.name] = declared
    return Outline(
        inputs,
        tuple(info.name for info in model.graph.output),
        frozenset(node.op_type for node in all_nodes(model)),
        tuple(path.parent / name for name in external_locations(model)),
        tuple(map(declared_type, model.graph.output)),
    )
