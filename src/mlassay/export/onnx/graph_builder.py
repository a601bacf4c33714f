"""Writing ONNX nodes as Python calls."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from mlassay.numerics.element_types import Tensor


class GraphBuilder:
    """Appends to a graph. Values go by their names; a numpy value becomes a constant."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}{number}" for number in itertools.count())

    def fresh_name(self) -> str:
        return next(self._names)

    def constant(self, value: Tensor | np.generic) -> str:
        name = self.fresh_name()
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def several(
        self, operator: str, outputs: Sequence[str], *inputs: Any, **attributes: Any
    ) -> Sequence[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.graph.node.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        return self.several(operator, [output or self.fresh_name()], *inputs, **attributes)[0]


def rebuilding(model: ModelProto, prefix: str) -> tuple[ModelProto, GraphBuilder]:
    """Return a copy of the model without its nodes, and a builder to write them again."""
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    return copy, GraphBuilder(copy.graph, prefix)
