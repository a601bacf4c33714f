"""Writing ONNX nodes as Python calls, and rewriting a model node by node."""

import itertools
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from mlassay.graphs.onnx_graphs import bodies_of, value_types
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
    copy = deepcopy(model)
    del copy.graph.node[:]
    return copy, GraphBuilder(copy.graph, prefix)


class Rewriter:
    """Copies a model node by node, with the bodies of its loops and branches.

    A subclass overrides `write` to put other nodes in a node's place, and `take` to change the
    inputs and constants of each graph.
    """

    def __init__(self, model: ModelProto, label: str) -> None:
        self._model = onnx.shape_inference.infer_shapes(model)
        self._prefixes = (f"mlassay.{label}{number}." for number in itertools.count())
        self.build = GraphBuilder(GraphProto(), "")
        """Appends to the graph that is being written."""
        self.types: Mapping[str, int] = {}
        """The element type of each value in scope, where ONNX can infer it."""

    def rewritten(self) -> ModelProto:
        self._rewrite(self._model.graph)
        return self._model

    def write(self, node: NodeProto) -> None:
        self.build.graph.node.append(node)

    def take(self, name: str) -> str:
        """Return the name of the value that the graph's nodes read for this input or constant."""
        return name

    def _rewrite(self, graph: GraphProto) -> None:
        outer = self.build, self.types
        self.build = GraphBuilder(graph, next(self._prefixes))
        self.types = {**self.types, **value_types(graph)}
        nodes = list(graph.node)
        del graph.node[:]
        given = [value.name for value in [*graph.input, *graph.initializer]]
        renamed = {name: taken for name in given if (taken := self.take(name)) != name}
        for node in nodes:
            _rename_inputs(node, renamed)
        self.types = {**self.types, **{new: self.types[old] for old, new in renamed.items()}}
        for node in nodes:
            for body in bodies_of(node):
                self._rewrite(body)
            self.write(node)
        self.build, self.types = outer


def _rename_inputs(node: NodeProto, renamed: Mapping[str, str]) -> None:
    node.input[:] = [renamed.get(name, name) for name in node.input]
    for body in bodies_of(node):
        own = {value.name for value in [*body.input, *body.initializer]}
        visible = {old: new for old, new in renamed.items() if old not in own}
        for inner in body.node:
            _rename_inputs(inner, visible)
