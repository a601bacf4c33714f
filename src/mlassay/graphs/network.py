"""A model's graph, in MLIR or ONNX, as layers that can be cut out.

A layer is an operation that computes tensors from the model's inputs. The other operations work on
constants, shapes or lists, and each piece takes along those that it needs.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from mlassay.numerics.tensor_type import TensorType

Layers = tuple[int, ...]
"""By their places in the graph, in order."""

_FIRST_WINDOW = 256
_LATER_WINDOWS = 1024


@dataclass(frozen=True)
class Node:
    operator: str
    label: str
    """How a reader finds it in the source: a name or a line."""
    reads: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: tuple[str, ...] = ()
    """The names of the weights that it loads or reads itself."""
    reads_only_shapes: bool = False
    can_end_a_piece: bool = True
    """False if a result is not a tensor, or the reference has no such value."""


@dataclass(frozen=True)
class Cut:
    layers: Layers
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Parts:
    """All that a cut needs."""

    nodes: list[int]
    constants: list[str]
    """Values that no node makes: ONNX's initializers."""
    inputs: list[str]
    folded: list[str]
    """Shapes of values that the piece lacks. As inputs, they would make its own shapes dynamic."""


class Network:
    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[str],
        outputs: Sequence[str],
        types: Mapping[str, TensorType],
    ) -> None:
        """`types` holds those of the tensors that the source declares."""
        self.nodes, self.inputs, self.outputs, self.types = nodes, inputs, outputs, types
        self.maker = {name: index for index, node in enumerate(nodes) for name in node.outputs}
        self.needs: dict[int, list[str]] = {}
        """For each layer, the inputs and the other layers' results that it computes from."""
        self._sources = {name: [name] for name in inputs}
        self._trace_sources()
        self._finals = set(self.sources_of(outputs))
        self.layers: Layers = tuple(sorted(self.behind(outputs)))
        self._readers: dict[str, set[int]] = defaultdict(set)
        for layer in self.layers:
            for name in self.needs[layer]:
                self._readers[name].add(layer)

    def _trace_sources(self) -> None:
        varying = set(self.inputs)
        for index, node in enumerate(self.nodes):
            sources = self.sources_of(node.reads)
            varies = not node.reads_only_shapes and not varying.isdisjoint(node.reads)
            if varies:
                varying.update(node.outputs)
            if varies and node.can_end_a_piece:
                self.needs[index] = sources
                self._sources |= {name: [name] for name in node.outputs}
            else:
                self._sources |= dict.fromkeys(node.outputs, sources)

    def sources_of(self, names: Iterable[str]) -> list[str]:
        """Return the nearest inputs and results of layers that these values are, or come from."""
        sources = []
        for name in names:
            sources += self._sources.get(name, [])
        return list(dict.fromkeys(sources))

    def results_of(self, nodes: Iterable[int]) -> Iterator[str]:
        for index in nodes:
            yield from self.nodes[index].outputs

    def behind(
        self,
        names: Iterable[str],
        within: Collection[int] | None = None,
        given: Collection[str] = (),
    ) -> list[int]:
        """Return the layers that these values come from, the nearest first."""
        allowed = set(self.needs if within is None else within)
        found: dict[int, None] = {}
        queue = self.sources_of(names)
        for name in queue:
            layer = self.maker.get(name, -1)
            if layer in allowed and layer not in found and name not in given:
                found[layer] = None
                queue += self.needs[layer]
        return list(found)

    def cut(self, layers: Iterable[int]) -> Cut:
        """Return the piece whose outputs are the values that the rest of the model needs."""
        inside = set(layers)
        made = self.results_of(sorted(inside))
        needed = (name for name in made if name in self._finals or self._readers[name] - inside)
        return Cut(tuple(sorted(inside)), tuple(needed))

    def cut_ending_in(self, output: str, within: Collection[int]) -> Cut:
        return Cut(tuple(sorted(self.behind([output], within))), (output,))

    def parts(self, cut: Cut, *, fold: bool = False) -> Parts:
        direct: list[str] = []
        for layer in cut.layers:
            direct += self.nodes[layer].reads
        at_hand = {*direct, *self.inputs, *self.results_of(cut.layers)}
        nodes, parts = set(cut.layers), Parts([], [], [], [])
        queue, seen = [*direct, *cut.outputs], set()
        for name in queue:
            index = self.maker.get(name)
            if name in seen or index in nodes:
                continue
            seen.add(name)
            if name in self.inputs or index in self.needs:
                parts.inputs.append(name)
            elif index is None:
                parts.constants.append(name)
            elif fold and self._is_shape_of_absent(self.nodes[index], at_hand):
                parts.folded.append(name)
            else:
                nodes.add(index)
                queue += self.nodes[index].reads
        parts.nodes.extend(sorted(nodes))
        return parts

    def _is_shape_of_absent(self, node: Node, at_hand: set[str]) -> bool:
        return node.reads_only_shapes and not at_hand.issuperset(self.sources_of(node.reads))

    def elements(self, names: Iterable[str]) -> int:
        """Count the values' elements, as far as their shapes are declared."""
        shapes = (self.types[name].sized(1) for name in names if name in self.types)
        return sum(math.prod(size or 1 for size in shape) for shape in shapes)

    def windows(self) -> Iterator[Layers]:
        """Divide the model into pieces that compile quickly. The first is the smallest."""
        rest, size = self.layers, _FIRST_WINDOW
        while len(rest) > size * 1.25:
            end = _narrowest(self._widths(rest), size, size // 8)
            yield rest[:end]
            rest, size = rest[end:], _LATER_WINDOWS
        yield rest

    def split(self, layers: Layers, count: int) -> list[Layers]:
        """Divide the layers about evenly, at places where few values cross.

        Such places are the ends of blocks, across which a compiler seldom fuses.
        """
        step, widths = len(layers) / count, self._widths(layers)
        ends = [_narrowest(widths, round(step * part), int(step / 3)) for part in range(1, count)]
        return [layers[start:end] for start, end in pairwise(sorted({0, *ends, len(layers)}))]

    def _widths(self, layers: Layers) -> list[int]:
        """Count, for the place before each layer, the values that are made and still needed."""
        place = {layer: index for index, layer in enumerate(layers)}
        changes = [0] * (len(layers) + 1)
        for layer in layers:
            for name in self.nodes[layer].outputs:
                if readers := [place[x] for x in self._readers[name] if x in place]:
                    changes[place[layer] + 1] += 1
                    changes[max(readers) + 1] -= 1
        return list(accumulate(changes))


def _narrowest(widths: Sequence[int], near: int, reach: int) -> int:
    places = range(near - reach, near + reach + 1)
    return min(places, key=lambda place: (widths[place], abs(place - near)))
