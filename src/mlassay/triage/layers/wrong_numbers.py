"""Finding the first layer whose output is wrong.

Each round cuts the model off at the earliest wrong value known, and makes many values before it
outputs too. An output cannot be fused away, so that can hide the fault; one value a round is
exposed from then on. The layer found is tried alone, and then with more and more before it.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from mlassay.records import OutputError
from mlassay.triage.layers.network import Cut, Network
from mlassay.triage.reduction import minimize

_EXPOSED_AT_ONCE = 32
_WINDOW = 256
_MOST_FALSE_ALARMS = 5
_MOST_MINIMIZED = 64
"""A larger piece is wrong by accumulation, and leaving nodes out would take very many compiles."""


@dataclass
class WrongNumberSearch:
    network: Network
    measure: Callable[[Cut], Sequence[OutputError]]
    """Tests a piece. It leaves out any output that it could not judge."""
    hidden: bool = False
    """Exposing values made a wrong one right."""
    _false_alarms: set[str] = field(default_factory=set)
    _smallest: Cut | None = None
    _error_when_wrong: dict[str, float] = field(default_factory=dict)

    def smallest_wrong_piece(self, final: str) -> Cut | None:
        """Return None if no piece, not even the whole, is wrong."""
        output = self._reproducibly_wrong(final)
        if not self._is_wrong_alone(output) and not self.hidden:
            output = self._sweep(output) or output
        piece = self._wrong_end(output, self.network.behind([output])) or []
        if 1 < len(piece) <= _MOST_MINIMIZED:
            kept = minimize(piece, lambda layers: self._is_wrong(output, layers))
            exposed = self.network.used_outputs(sorted(kept), only_outside=False)
            self.hidden = self._hides(self._cut(exposed, kept), output)
        return self._smallest

    def _reproducibly_wrong(self, final: str) -> str:
        """A value at the edge of its limit can be over it among others, and under it alone."""
        scope = self.network.behind([final])
        while len(self._false_alarms) < _MOST_FALSE_ALARMS:
            output = self._first_wrong(final, scope)
            if output == final or self._is_wrong_alone(output) or self._is_wrong(output, scope):
                return output
            self._false_alarms.add(output)
        return final

    def _first_wrong(self, wrong: str, scope: Collection[int]) -> str:
        network = self.network
        suspects, count = set(network.behind([wrong], scope)), _EXPOSED_AT_ONCE
        while suspects := suspects - {network.maker[wrong]}:
            probes = _spread(sorted(suspects), count)
            exposed = network.used_outputs(probes, only_outside=False)
            right = self._check(
                cut := self._cut([*exposed, wrong] if count > 1 else exposed, scope)
            )
            if count > 1 and all(right.values()):
                self.hidden |= self._hides(cut, wrong)
                count = 1
                continue
            off = (name for name in exposed if right.get(name) is False)
            wrong = next((name for name in off if name not in self._false_alarms), wrong)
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
            right = self._check(Cut(window, exposed))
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
        cut = self._cut([output], layers)
        if not cut.layers or self._check(cut).get(output) is not False:
            return False
        if self._smallest is None or len(cut.layers) < len(self._smallest.layers):
            self._smallest = cut
        return True

    def _check(self, cut: Cut) -> dict[str, bool]:
        outputs = self.measure(cut)
        self._error_when_wrong |= {
            output.name: _size_of(output) for output in outputs if not output.matches
        }
        return {output.name: output.matches for output in outputs}

    def _hides(self, cut: Cut, name: str) -> bool:
        """The error must fall, not merely slip under its limit."""
        before = self._error_when_wrong.get(name, 0)
        return any(
            output.name == name and output.matches and _size_of(output) < before / 2
            for output in self.measure(cut)
        )

    def _cut(self, outputs: Sequence[str], within: Collection[int]) -> Cut:
        return Cut(tuple(sorted(self.network.behind(outputs, within))), tuple(outputs))


def _size_of(output: OutputError) -> float:
    if output.relative_l2 is None:  # Integers, or a NaN.
        return 0 if output.matches else math.inf
    return output.relative_l2


def _spread(items: Sequence[int], count: int) -> list[int]:
    if len(items) <= count:
        return list(items)
    return [items[len(items) * step // (count + 1)] for step in range(1, count + 1)]
