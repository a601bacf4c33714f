"""Finding the first layer whose output is wrong.

Each round cuts the model off at the earliest wrong value known, and makes many values before it
outputs too. An output cannot be fused away, so that can hide the fault; one value a round is
exposed from then on. The layer found is tried alone, and then with more and more before it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mlassay.triage.layers.network import Cut, Network
from mlassay.triage.reduction import minimize

_EXPOSED_AT_ONCE = 32
_WINDOW = 256
_MOST_MINIMIZED = 64
"""A larger piece is wrong by accumulation, and leaving nodes out would take very many compiles."""


@dataclass
class WrongNumberSearch:
    network: Network
    check: Callable[[Cut], dict[str, bool]]
    """Tells which of a piece's outputs are right. It leaves out any that it could not judge."""
    hidden: bool = False
    """Exposing values made a wrong one right."""

    def smallest_wrong_piece(self, output: str) -> Cut | None:
        """Return None if no piece, not even the whole, is wrong."""
        scope = self.network.behind([output])
        output = self._first_wrong(output, scope)
        if not self._is_wrong_alone(output) and not self.hidden:
            output = self._sweep(output) or output
        if not (piece := self._wrong_end(output, self.network.behind([output]))):
            return None
        if len(piece) <= _MOST_MINIMIZED:
            piece = list(minimize(piece, lambda layers: self._is_wrong(output, layers)))
        if 1 < len(piece) <= _MOST_MINIMIZED and not self.hidden:
            exposed = self.network.used_outputs(sorted(piece), only_outside=False)
            self.hidden = self.check(self._cut(exposed, piece)).get(output, False)
        return self._cut([output], piece)

    def _first_wrong(self, wrong: str, scope: Collection[int]) -> str:
        network = self.network
        suspects, count = set(network.behind([wrong], scope)), _EXPOSED_AT_ONCE
        while suspects := suspects - {network.maker[wrong]}:
            probes = _spread(sorted(suspects), count)
            exposed = network.used_outputs(probes, only_outside=False)
            right = self.check(self._cut([*exposed, wrong] if count > 1 else exposed, scope))
            if count > 1 and all(right.values()):
                self.hidden |= wrong in right
                count = 1
                continue
            wrong = next((name for name in exposed if right.get(name) is False), wrong)
            earlier = [name for name in exposed if network.maker[name] < network.maker[wrong]]
            cleared = network.behind(filter(right.get, earlier), scope)
            suspects = suspects.intersection(network.behind([wrong], scope)) - {*cleared, *probes}
        return wrong

    def _sweep(self, output: str) -> str | None:
        """Look at every value, a window at a time, for a fault that later layers damp."""
        layers = sorted(self.network.behind([output]))
        for start in range(0, len(layers), _WINDOW):
            window = tuple(layers[start : start + _WINDOW])
            exposed = self.network.used_outputs(window, only_outside=False)
            right = self.check(Cut(window, exposed))
            first = next((name for name in exposed if right.get(name) is False), None)
            if first and self._is_wrong_alone(first):
                return first
        return None

    def _wrong_end(self, output: str, nearest: Sequence[int]) -> list[int] | None:
        """Take the output's own layer, then twice as many each time, until the piece is wrong."""
        for power in range(len(nearest).bit_length() + 1):
            if self._is_wrong(output, piece := list(nearest[: 1 << power])):
                return piece
        return None

    def _is_wrong_alone(self, output: str) -> bool:
        return self._is_wrong(output, [self.network.maker[output]])

    def _is_wrong(self, output: str, layers: Collection[int]) -> bool:
        makes_it = self.network.maker[output] in layers
        return makes_it and self.check(self._cut([output], layers)).get(output) is False

    def _cut(self, outputs: Sequence[str], within: Collection[int]) -> Cut:
        return Cut(tuple(sorted(self.network.behind(outputs, within))), tuple(outputs))


def _spread(items: Sequence[int], count: int) -> list[int]:
    if len(items) <= count:
        return list(items)
    return [items[len(items) * step // (count + 1)] for step in range(1, count + 1)]
