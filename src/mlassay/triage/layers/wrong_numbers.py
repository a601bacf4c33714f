"""Finding the first layer whose result is wrong, given right inputs.

The model is tried one window at a time, from its start. A *survey* divides a window into segments
and makes the values between them outputs, so that one compile tells which segment goes wrong. That
segment is surveyed in turn, down to one layer, which must then be wrong alone.

An output cannot be fused away, so a survey can hide the fault. A segment that is wrong only as a
whole is shrunk to the layers that are wrong together.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from mlassay.graphs.network import Cut, Layers, Network
from mlassay.records import OutputError
from mlassay.triage.reduction import minimize

_SEGMENTS = 32
_MOST_SURVEYED_SINGLY = 64
_MOST_ELEMENTS_EXPOSED = 1 << 27
_STEEPEST_TRIED = 2
_MOST_MINIMIZED = 64
"""A larger piece is wrong by accumulation, and leaving layers out would take very many compiles."""


@dataclass(frozen=True)
class _Segment:
    layers: Layers
    wrong: bool
    error: float
    """The largest relative error of its outputs."""
    inherited: float
    """The same of its inputs."""


@dataclass
class WrongNumberSearch:
    """One search of one model. It remembers the segments that it has followed."""

    network: Network
    measure: Callable[[Cut], Sequence[OutputError]]
    """Tests a piece, once. It leaves out any output that it could not judge."""
    final_error: float
    """The relative error of the model's own output."""
    _followed: set[Layers] = field(default_factory=set)

    def smallest_wrong_piece(self) -> Cut | None:
        """Return None if no piece, not even the whole, is wrong."""
        seen: list[_Segment] = []
        windows = list(self.network.windows())
        for window in windows:
            segments = self._survey(window)
            seen += segments
            # A slight error seldom explains a gross one, and may be the reference's, so it waits.
            if any(map(self._is_gross, segments)) and (cut := self._follow_suspects(seen)):
                return cut
        return self._follow_suspects(seen) or self._search_unexposed(windows)

    def is_hidden_by_exposing(self, cut: Cut) -> bool:
        """The error must fall, not merely slip under its limit."""
        if len(cut.layers) > _MOST_MINIMIZED:
            return False
        (fused,) = self.measure(cut)
        exposed = self.measure(self._exposing(cut.layers, [(layer,) for layer in cut.layers]))
        return any(
            output.name == fused.name
            and output.matches
            and relative_error(output) < relative_error(fused) / 2
            for output in exposed
        )

    def _survey(self, layers: Layers) -> list[_Segment]:
        network = self.network
        count = len(layers) if len(layers) <= _MOST_SURVEYED_SINGLY else _SEGMENTS
        while True:
            segments = network.split(layers, count)
            cut = self._exposing(layers, segments)
            if count <= 2 or network.elements(cut.outputs) <= _MOST_ELEMENTS_EXPOSED:
                break
            count = count * 3 // 4
        verdicts = {output.name: output for output in self.measure(cut)}

        def judged(segment: Layers) -> _Segment:
            made = network.cut(segment).outputs
            read = set().union(*(network.needs[layer] for layer in segment)) - {*made}
            outputs = [verdicts[name] for name in made if name in verdicts]
            inputs = [verdicts[name] for name in read if name in verdicts]
            wrong = not all(output.matches for output in outputs)
            error = max(map(relative_error, outputs), default=0)
            inherited = max(map(relative_error, inputs), default=0)
            return _Segment(segment, wrong, error, inherited)

        return list(map(judged, segments))

    def _exposing(self, layers: Layers, segments: Iterable[Layers]) -> Cut:
        outputs: list[str] = []
        for segment in segments:
            outputs += self.network.cut(segment).outputs
        return Cut(layers, tuple(outputs))

    def _is_gross(self, segment: _Segment) -> bool:
        return segment.wrong and segment.error >= min(self.final_error, 1) / 10

    def _follow_suspects(self, segments: Sequence[_Segment]) -> Cut | None:
        """Follow the first wrong segments, and then those in which the error grows most.

        A norm can damp a fault to within its limit before the segment ends.
        """
        floor = min(self.final_error, 1) / 100 or math.ulp(1)
        growing = [segment for segment in segments if segment.error > 2 * segment.inherited]
        growing.sort(key=lambda segment: -segment.error / max(segment.inherited, floor))
        gross = [segment for segment in segments if self._is_gross(segment)]
        wrong = [segment for segment in segments if segment.wrong]
        fresh_gross = [s for s in gross if s in growing and s.layers not in self._followed]
        for suspect in [*gross[:1], *wrong[:1], *growing[:_STEEPEST_TRIED], *fresh_gross[:1]]:
            if suspect.layers not in self._followed:
                self._followed.add(suspect.layers)
                if cut := self._follow(suspect):
                    return cut
        return None

    def _follow(self, suspect: _Segment) -> Cut | None:
        if len(suspect.layers) == 1:
            alone = self.network.cut(suspect.layers)
            return alone if self._wrong_output(alone) else None
        segments = self._survey(suspect.layers)
        if any(segment.wrong for segment in segments) and (cut := self._follow_suspects(segments)):
            return cut
        return self._wrong_together(suspect.layers) if suspect.wrong else None

    def _search_unexposed(self, windows: Sequence[Layers]) -> Cut | None:
        """Look for a fault that the surveys hid, in ever more of the model with nothing exposed."""
        start: Layers = ()
        for window in windows:
            if cut := self._wrong_together(start + window, len(start)):
                return cut
            start += window
        return None

    def _wrong_together(self, layers: Layers, known_right: int = 0) -> Cut | None:
        """Find where the layers first go wrong, and then which of those before that it takes."""
        network = self.network

        def wrong_within(count: int) -> str | None:
            return self._wrong_output(network.cut(layers[:count]))

        if not wrong_within(len(layers)):
            return None
        counts = range(len(layers))
        end = bisect_left(counts, True, known_right + 1, key=lambda n: bool(wrong_within(n)))
        output = wrong_within(end)
        assert output is not None

        def is_wrong(some: Sequence[int]) -> bool:
            cut = network.cut_ending_in(output, some)
            return bool(cut.layers and self._wrong_output(cut))

        nearest = network.behind([output], layers)
        ever_more = (nearest[: 1 << power] for power in range(len(nearest).bit_length() + 1))
        if (kept := next(filter(is_wrong, ever_more), None)) is None:
            return None
        if len(kept) <= _MOST_MINIMIZED:
            kept = list(minimize(kept, is_wrong))
        return network.cut_ending_in(output, kept)

    def _wrong_output(self, cut: Cut) -> str | None:
        return next((output.name for output in self.measure(cut) if not output.matches), None)


def relative_error(output: OutputError) -> float:
    if output.relative_l2 is None:  # Integers, or a NaN.
        return 0 if output.matches else 1
    return min(output.relative_l2, 1e6)
