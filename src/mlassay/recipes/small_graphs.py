"""Cases small enough to hold their weights, written node by node."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import ModelProto, helper

from mlassay.cases.case_file import InputSpec, SeededInput
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.numerics.element_types import DTYPES, Shape, Tensor
from mlassay.numerics.seeded import seeded_tensor

_OPSET, _IR_VERSION = 19, 9


@dataclass(frozen=True)
class SmallGraph:
    name: str
    """The case's folder in the suite."""
    description: str
    inputs: tuple[InputSpec, ...]
    write: Callable[[GraphBuilder], Sequence[str]]
    """Writes the nodes, and returns the names of the outputs."""
    precision: str = "f32"
    lowerable: bool = False

    def model(self) -> ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                item.name, helper.np_dtype_to_tensor_dtype(DTYPES[item.dtype]), item.shape
            )
            for item in self.inputs
        ]
        graph = helper.make_graph([], "main", inputs, [])
        outputs = self.write(GraphBuilder(graph, "v"))
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
        by_name = {info.name: info for info in inferred}
        model.graph.output.extend(by_name[name] for name in outputs)
        onnx.checker.check_model(model, full_check=True)
        return model


def seeded(name: str, shape: Shape, dtype: str, center: float, spread: float) -> InputSpec:
    values = SeededInput(center=center, spread=spread)
    return InputSpec(name=name, shape=shape, dtype=dtype, seeded=values)


def uniform(name: str, shape: Shape, center: float, spread: float, dtype: str = "f32") -> Tensor:
    return seeded_tensor(0, name, shape, DTYPES[dtype], center, spread)


def layer_weights(name: str, shape: Shape, terms: int) -> Tensor:
    """Weights under which a sum of `terms` products has the variance of one input."""
    return uniform(name, shape, 0.0, math.sqrt(3 / terms))


def sizes(*values: int) -> Tensor:
    return np.array(values, np.int64)
