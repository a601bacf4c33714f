"""Choosing a reference that two independent witnesses agree on.

Witnesses are asked in this order: the user's expected outputs, PyTorch, ONNX Runtime with no graph
optimization, and ONNX's evaluator. Of two that agree within the output's check, the first one's
values are stored. If the two ONNX engines disagree, both run again in f64, and an answer that the
other engine then confirms is stored.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from mlassay.errors import UnfitError
from mlassay.graphs.onnx_graphs import set_outputs
from mlassay.numerics.compare import Reference, compare_values, in_reference_order
from mlassay.numerics.element_types import Tensor
from mlassay.references.evaluator import (
    ENGINES,
    TO_F64,
    Engine,
    EvaluationError,
    Evaluator,
    NamedTensors,
    widened,
)

_APART = 1e-3
"""Two engines that differ by this share of a value's size differ by more than rounding in f32."""


@dataclass(frozen=True)
class Witness:
    """The outputs according to one implementation of the model."""

    key: str
    """Its name for --trust. Answers that share a key do not confirm each other."""
    title: str
    outputs: Mapping[str, Tensor]

    def answer(self, check: Reference) -> Tensor:
        """Return an output. A flat one, as a raw file gives it, takes the output's shape."""
        values = self.outputs[check.name]
        if values.ndim == 1 and values.size == math.prod(check.shape):
            return values.reshape(check.shape)
        return values

    def vouching_for(self, check: Reference, source: str) -> Reference:
        """Return the check with this witness's answer as its reference."""
        values = self.answer(check)
        if values.shape != check.shape:
            raise UnfitError(
                f"'{check.name}' has the shape {list(values.shape)} in {self.title}, "
                f"but the model gives {list(check.shape)}"
            )
        return replace(check, values=in_reference_order(values, check), source=source)

    def vouching_alone(self, check: Reference, why: str) -> Reference:
        """Nothing confirms the answer, so it cannot verify the stack that gave it."""
        vouched = self.vouching_for(check, f"{self.title} alone{why}")
        return replace(vouched, recorded_by=self.key)


class Witnesses:
    """Asks each engine at most once, and only when the answers so far settle nothing.

    Make one for a model, and `settle` each output. `known` holds the results of engines that ran
    already. `given` holds outputs from elsewhere: the user's own, then PyTorch's. The first of
    them that has an output must be confirmed, or the model is refused. `trusted` is the key of a
    witness whose answers need no confirmation.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        known: Mapping[Engine, NamedTensors],
        given: Sequence[Witness],
        trusted: str | None,
    ) -> None:
        self._evaluator, self._known = evaluator, known
        self._given, self._trusted = given, trusted
        self._asked: dict[tuple[Engine, bool], Witness | None] = {}
        self._refusals: list[str] = []

    def settle(self, check: Reference) -> Reference:
        """Return the check with the values that were agreed on, and with their source."""
        if self._trusted:
            return self._take_on_trust(check)
        heard: list[Witness] = []
        for witness in self._witnesses_of(check.name):
            for earlier in self._to_confirm(heard):
                if earlier.key != witness.key and not _difference(witness, earlier, check):
                    return earlier.vouching_for(check, _agreement(earlier, witness, heard))
            heard.append(witness)
        if len(heard) == 1:
            return heard[0].vouching_alone(check, f". {self._why_alone}")
        raise UnfitError(self._dispute(check, heard))

    def _to_confirm(self, heard: list[Witness]) -> list[Witness]:
        """Two engines that agree do not outvote an answer that was given."""
        if heard and any(heard[0] is given for given in self._given):
            return heard[:1]
        return heard

    def _take_on_trust(self, check: Reference) -> Reference:
        for witness in self._witnesses_of(check.name):
            if witness.key == self._trusted:
                return witness.vouching_alone(check, ", as --trust asked.")
        lack = f"--trust {self._trusted}: there is no '{check.name}' from that witness"
        raise UnfitError("\n".join([lack, *self._refusals]))

    @property
    def _why_alone(self) -> str:
        origin = str(self._evaluator.origin)
        return self._refusals[0].replace(origin, "it").splitlines()[0][:300]

    def _witnesses_of(self, name: str) -> Iterator[Witness]:
        given = [witness for witness in self._given if name in witness.outputs]
        yield from given
        able = []
        for engine in ENGINES:
            if witness := self._answer_of(engine, wide=False):
                able.append(engine)
                yield witness
        if len(given) + len(able) > 1:  # They disagree, and rounding may be the cause.
            for engine in able:
                if witness := self._answer_of(engine, wide=True):
                    yield witness

    def _answer_of(self, engine: Engine, *, wide: bool) -> Witness | None:
        if (engine, wide) not in self._asked:
            self._asked[engine, wide] = self._ask(engine, wide)
        return self._asked[engine, wide]

    def _ask(self, engine: Engine, wide: bool) -> Witness | None:
        model, title = self._evaluator.graph, f"{engine.title} {engine.version}"
        if wide:
            model, title = widened(model, TO_F64), f"{title} in f64"
        elif engine in self._known:
            return Witness(engine.key, title, self._known[engine])
        try:
            (outputs,) = self._evaluator.run(model, engine=engine)
        except EvaluationError as error:
            self._refusals.append(str(error))
            return None
        return Witness(engine.key, title, outputs)

    def _dispute(self, check: Reference, heard: list[Witness]) -> str:
        first, origin = heard[0], self._evaluator.origin
        others = [witness for witness in heard if witness.key != first.key]
        lines = [
            f"'{check.name}' of {origin} has no reference: the values from {first.title} differ "
            f"from those from {' and '.join(witness.title for witness in others)}.",
            f"Expected is {first.title}, and got is {others[0].title}:",
            _difference(others[0], first, check),
        ]
        if place := self._first_node_apart():
            lines.append(f"The two engines first differ at {place}.")
        keys = " or ".join(dict.fromkeys(f"--trust {witness.key}" for witness in heard))
        return "\n".join([*lines, f"If you know which is right, add {keys}."])

    def _first_node_apart(self) -> str | None:
        probe = deepcopy(self._evaluator.graph)
        nodes = [node for node in probe.graph.node if node.output[0]]
        set_outputs(probe, [node.output[0] for node in nodes])
        try:
            runs = [self._evaluator.run(probe, engine=engine)[0] for engine in ENGINES]
        except EvaluationError:
            return None
        for node in nodes:
            if _are_apart(runs, node.output[0]):
                return f"the {node.op_type} that gives '{node.output[0]}'"
        return None


def _difference(one: Witness, other: Witness, check: Reference) -> str:
    """Say how two answers differ by more than the check allows; nothing if they do not."""
    got, expected = one.answer(check), other.answer(check)
    if not got.shape == expected.shape == check.shape:
        return f"got the shape {list(got.shape)}, expected {list(expected.shape)}"
    return compare_values(got, other.vouching_for(check, "")).details


def _agreement(first: Witness, second: Witness, heard: list[Witness]) -> str:
    source = f"{first.title}, confirmed by {second.title}."
    if others := [witness.title for witness in heard if witness is not first]:
        source += f" Not confirmed by {' or '.join(others)}."
    return source


def _are_apart(runs: list[NamedTensors], name: str) -> bool:
    one, other = (run[name] for run in runs)
    if not isinstance(one, np.ndarray) or one.dtype.kind not in "biuf":
        return False
    one, other = one.astype(float), np.asarray(other, float)
    size = np.abs(one[np.isfinite(one)]).max(initial=0.0)
    return one.shape != other.shape or not np.allclose(one, other, 0, _APART * size, True)
