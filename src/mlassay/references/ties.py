"""Answers that differ from the reference and are right: ties in a ranking, and an open order.

An index from ArgMax, ArgMin or TopK may be any whose score ties with the winner's, within the
bounds of both scores.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto, NodeProto, helper, shape_inference

from mlassay.graphs.onnx_builder import Rewriter
from mlassay.graphs.onnx_graphs import attribute_of, element_type, nodes_in, value_types
from mlassay.numerics.compare import Reference, compare_values
from mlassay.numerics.element_types import Tensor, is_integer
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.proof import allowed_errors
from mlassay.references.tolerances import UnstableError

# These hand their first input on, with its elements in the same order.
_SAME_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MOST_TIES = 1_000_000


@dataclass(frozen=True)
class Ranking:
    """An output that holds the indices of an ArgMax, an ArgMin or a TopK."""

    scores: str
    """The name of a further output, which holds the values that are ranked."""
    axis: int


def expose_scores(model: ModelProto) -> dict[str, Ranking]:
    """Find the outputs that rank floats, and make those floats outputs too."""
    graph = model.graph
    makers: dict[str, NodeProto] = {}
    for node in graph.node:
        makers |= dict.fromkeys(node.output, node)
    rankers = {}
    for info in graph.output:
        name = info.name
        while name in makers and makers[name].op_type in _SAME_ORDER:
            name = makers[name].input[0]
        node = makers.get(name, NodeProto())
        ranks = node.op_type in ("ArgMax", "ArgMin", "TopK") and name == node.output[-1]
        if ranks and is_integer(element_type(info.type.tensor_type.elem_type)):
            rankers[info.name] = node
    types = value_types(shape_inference.infer_shapes(model).graph) if rankers else {}
    rankings = {}
    for name, node in rankers.items():
        if (code := types.get(node.input[0])) and not is_integer(element_type(code)):
            scores = f"the scores of {name}"
            graph.node.append(helper.make_node("Identity", node.input[:1], [scores]))
            graph.output.append(helper.make_tensor_value_info(scores, code, None))
            default_axis = -1 if node.op_type == "TopK" else 0
            rankings[name] = Ranking(scores, attribute_of(node, "axis", default_axis))
    return rankings


def check_with_ties(indices: Reference, scores: Reference, axis: int) -> Reference:
    """Accept any index whose score is within both scores' bounds of the chosen one's."""
    axis %= len(scores.shape)
    values = scores.values.astype(np.float64)
    allowed = allowed_errors(scores).reshape(scores.shape)
    chosen = indices.values.reshape(*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
    positions = np.arange(chosen.size).reshape(chosen.shape)
    pairs = [np.empty((0, 2), np.int64)]
    for rank in range(chosen.shape[axis]):
        winners = chosen.take([rank], axis).astype(np.int64)
        best, slack = (np.take_along_axis(t, winners, axis) for t in (values, allowed))
        with np.errstate(invalid="ignore"):
            tied = (np.abs(values - best) <= allowed + slack) | (values == best)
        tied &= tied.sum(axis, keepdims=True) > 1
        places = np.broadcast_to(positions.take([rank], axis), tied.shape)[tied]
        pairs.append(np.stack([places, np.nonzero(tied)[axis]], axis=1))
        if sum(map(len, pairs)) > _MOST_TIES:
            raise UnstableError(f"'{indices.name}' has more than {_MOST_TIES:,} ties")
    ties = np.concatenate(pairs)
    if not ties.size:
        return indices
    count = np.unique(ties[:, 0]).size
    share = f"{count:,} of {chosen.size:,} indices"
    tolerance = Tolerance(
        basis=f"For {share}, other scores tie within their bounds: {scores.tolerance.basis}",
        unchecked=(f"{share} have several right values",) if 2 * count > chosen.size else (),
    )
    return replace(indices, tolerance=tolerance, ties=ties)


def has_open_order(model: ModelProto) -> bool:
    return any(map(_is_unsorted, nodes_in(model.graph)))


def with_order(model: ModelProto, *, reverse: bool) -> ModelProto:
    """Make each TopK that leaves its order open sort its results, or sort them the other way."""
    return _Ordering(model, reverse).rewritten()


def check_in_any_order(check: Reference, reversed_result: Tensor) -> Reference:
    """Open the axis along which the output follows the order of a TopK, if it does."""
    if compare_values(reversed_result, check).matches:
        return check
    for axis in range(len(check.shape)):
        if compare_values(np.flip(reversed_result, axis), check).matches:
            tolerance = check.tolerance.model_copy(update={"unordered_axis": axis})
            return replace(check, tolerance=tolerance)
    raise UnstableError(f"'{check.name}' depends on an order that TopK with sorted=0 leaves open")


def _is_unsorted(node: NodeProto) -> bool:
    return node.op_type == "TopK" and not attribute_of(node, "sorted", 1)


class _Ordering(Rewriter):
    def __init__(self, model: ModelProto, reverse: bool) -> None:
        super().__init__(model, "order")
        self._step = -1 if reverse else 1

    def write(self, node: NodeProto) -> None:
        if not _is_unsorted(node):
            super().write(node)
            return
        axis, largest = attribute_of(node, "axis", -1), attribute_of(node, "largest", 1)
        results = [self.build.fresh_name() for _ in node.output]
        self.build.several("TopK", results, *node.input, axis=axis, largest=largest)
        start, end = min(self._step, 0), self._step * np.iinfo(np.int64).max
        whole = [np.array([value], np.int64) for value in (start, end, axis, self._step)]
        for result, name in zip(results, node.output, strict=True):
            self.build("Slice", result, *whole, output=name)
