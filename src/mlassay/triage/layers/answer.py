"""Describing the operations that a search found, in the model's own terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from mlassay.graphs.network import Cut, Network
from mlassay.kernels import match_kernels
from mlassay.records import Record
from mlassay.triage.layers.cutter import Cutter

_OPERATIONS_SHOWN = 20


@dataclass(frozen=True)
class Operation:
    operator: str
    label: str
    number: str
    """Its place among the layers, as in "45 of 1,567"."""
    place: str
    """The module that it belongs to, or the nearest before it, going by the weights' names."""
    inputs: list[str]
    weights: list[str]
    outputs: list[str]

    @property
    def title(self) -> str:
        return f"{self.operator} {self.place}".strip()

    def lines(self) -> Iterator[str]:
        yield f"{self.title} ({', '.join(filter(None, [self.label, self.number]))})"
        yield f"  {', '.join(self.inputs)} -> {', '.join(self.outputs)}"
        yield from (f"  weight {weight}" for weight in self.weights)


def operations_of(cutter: Cutter, cut: Cut) -> list[Operation]:
    return [_operation(cutter, layer) for layer in cut.layers]


def kernels_of(piece: Record, whole: Record) -> list[str]:
    """Name the piece's kernels, each with the model's kernel that does the same matrix operation.

    Any other operation is fused into a neighbour there, which its kernel's name does not tell.
    """
    names = []
    for pair in match_kernels(whole.kernels, piece.kernels):
        if pair.new and pair.old and pair.new.matrix_operation:
            names.append(f"{pair.new.name}, like {pair.old.name} in the whole model")
        elif pair.new:
            names.append(pair.new.name)
    return names[:_OPERATIONS_SHOWN]


def answer_lines(operations: list[Operation]) -> Iterator[str]:
    if (hidden := len(operations) - _OPERATIONS_SHOWN) > 0:
        yield f"{hidden:,} operations, and then:"
    for operation in operations[-_OPERATIONS_SHOWN:]:
        yield from operation.lines()


def _operation(cutter: Cutter, layer: int) -> Operation:
    network, node = cutter.network, cutter.network.nodes[layer]
    # These compute from the inputs too, but cannot end a piece, so they go with their reader.
    carried = [
        other.operator
        for other in (network.nodes[index] for index in network.parts(Cut((layer,), ())).nodes)
        if other is not node and not other.can_end_a_piece and _is_data(network, other.outputs)
    ]
    weights = _weights(network, layer)
    return Operation(
        ", ".join([*carried, node.operator]),
        node.label,
        f"{network.layers.index(layer) + 1:,} of {len(network.layers):,}",
        _place(network, layer),
        [cutter.type_text(name) for name in network.needs[layer]],
        [f"{name} {network.types.get(value, '')}".strip() for name, value in weights.items()],
        [cutter.type_text(name) for name in node.outputs],
    )


def _is_data(network: Network, names: tuple[str, ...]) -> bool:
    return bool(network.sources_of(names)) and any(name in network.types for name in names)


def _weights(network: Network, layer: int) -> dict[str, str]:
    """Return the value that each weight is read as, by the weight's name."""
    nodes = (network.nodes[index] for index in network.parts(Cut((layer,), ())).nodes)
    return {
        name: name if name in network.types else node.outputs[0]
        for node in nodes
        for name in node.weights
    }


def _place(network: Network, layer: int) -> str:
    """The graphs that exporters write seldom have locations, but their weights have paths."""
    for other in [layer, *network.behind(network.needs[layer])]:
        paths = filter(None, (name.split(".")[:-1] for name in _weights(network, other)))
        shared = takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
        if module := ".".join(words[0] for words in shared):
            return f"{'in' if other == layer else 'after'} {module}"
    return ""
