"""From an ONNX model and its inputs to proven checks of its outputs. Start at `derive_checks`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np
from onnx import ModelProto

from mlassay.errors import UnfitError
from mlassay.graphs.onnx_graphs import nodes_in
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer
from mlassay.numerics.tolerance import Tolerance
from mlassay.references import int8, simulation, ties
from mlassay.references.evaluator import (
    ENGINES,
    TO_F32,
    Engine,
    EvaluationError,
    Evaluator,
    NamedTensors,
    element_count,
    refusing_invalid_graphs,
    upgraded,
    widened,
)
from mlassay.references.noise import F32_STEPS, with_output_noise
from mlassay.references.precisions import CALIBRATED, QUANTIZED
from mlassay.references.proof import (
    Checks,
    accepted_faults,
    proven,
    refuse_useless_checks,
    refuse_useless_outputs,
)
from mlassay.references.tolerances import UnstableError, derive_check
from mlassay.references.witnesses import Witness, Witnesses

_OPSET_WITH_BF16 = 13
_FEWEST_RUNS, _MOST_RUNS = 4, 32
_ELEMENTS_IN_ALL_RUNS = 100_000_000
_CALIBRATED_SHARE = 0.9
_NOISE = f"noise on each operator ({F32_STEPS} steps of f32 or f64, half a step of f16 or bf16)"
_METHODS = {
    QUANTIZED: f"{_NOISE} and of {simulation.QUANTIZER_NOISE:g} before each quantizer",
    "f16": "rounding every value to f16",
    "bf16": "rounding every value to bf16",
    "int8": "per-tensor int8 for each product's operands and result, then rounding to f16",
    "fp8": "per-tensor fp8 (E4M3) for each operator's operands, then rounding to f16",
}


def derive_checks(
    evaluator: Evaluator,
    precision: str,
    report: Callable[[str], None] = lambda _note: None,
    *,
    lowerable: bool = False,
    given: Sequence[Witness] = (),
    trusted: str | None = None,
    samples: Sequence[Sequence[Tensor]] = (),
    most_runs: int = _MOST_RUNS,
) -> dict[str, Checks]:
    """Return the checks of all outputs by precision, the model's own first.

    Each has the whole reference, its witnesses as `source`, and a tolerance whose `unchecked`
    holds what the proof found. A model that cannot be checked raises `UnfitError`, and one that
    no engine runs raises `EvaluationError`.

    Args:
        evaluator: The model with its inputs: `Evaluator(path, model, arrays)`.
        precision: The model's narrowest float type, or `QUANTIZED`.
        report: Is told why a lower precision gets no checks.
        lowerable: Also derive checks for configs that lower f32 to f16, bf16 or int8.
        given: Results from elsewhere than the ONNX engines.
        trusted: The key of a witness that needs no confirmation.
        samples: The inputs on which a config that quantizes will calibrate.
        most_runs: Of the simulation.
    """
    simulator, origin = Simulator(evaluator, precision, most_runs), evaluator.origin
    exact = {name: simulator.exact[name] for name in evaluator.output_types}
    expected = [x for one in given if one.key == "expected" for x in one.outputs.values()]
    refuse_useless_outputs(exact, origin, [*evaluator.arguments, *expected])
    try:
        own = simulator.own_checks()
    except UnstableError as error:
        raise UnfitError(f"{origin} cannot be checked with these inputs: {error}") from error
    refuse_useless_checks(own, precision, origin)
    witnesses = Witnesses(simulator.plain, {simulator.engine: simulator.exact}, given, trusted)
    own = {name: witnesses.settle(check) for name, check in own.items()}
    found = {precision: own}
    if lowerable:
        for lower, checks in simulator.lower_checks(samples, report).items():
            found[lower] = {}
            for name, settled in own.items():
                found[lower][name] = replace(
                    checks[name],
                    values=settled.values,
                    source=settled.source,
                    recorded_by=settled.recorded_by,
                )
    return found


class Simulator:
    """Runs one model, with one set of inputs, exactly and with the errors of each precision.

    Making one picks an engine and does the runs at the model's own precision. Each method then
    gives checks whose references are that engine's alone; lower precisions run when asked for.

    Attributes:
        plain: The model as the engines run it: in f32 for f16 and bf16, and with sorted rankings.
        engine: The first engine that can run the simulation.
        exact: That engine's results without errors.
    """

    def __init__(self, evaluator: Evaluator, precision: str, most_runs: int = _MOST_RUNS) -> None:
        self._precision = precision
        self._names = list(evaluator.output_types)
        with refusing_invalid_graphs(evaluator.origin):
            self._unordered = model = deepcopy(upgraded(evaluator.graph, _OPSET_WITH_BF16))
            self._rankings = ties.expose_scores(model)
            if ties.has_open_order(model):
                model = ties.with_order(model, reverse=False)
            self._evaluator = replace(evaluator, graph=model)
            self.plain = replace(evaluator, graph=widened(model, TO_F32))
            affordable = _ELEMENTS_IN_ALL_RUNS // max(element_count(model), 1)
            self._run_count = min(max(affordable, _FEWEST_RUNS), most_runs)
            self.engine, self.exact, self._own_runs = self._first_runs()

    def own_checks(self) -> Checks:
        """For the model as it is written."""
        return self._checks(self._own_runs, self._precision, self._own_method)

    def lower_checks(
        self, samples: Sequence[Sequence[Tensor]], report: Callable[[str], None]
    ) -> dict[str, Checks]:
        """For configs that lower an f32 model, at each precision where a check can fail.

        `samples` are the inputs on which int8 will be calibrated.
        """
        precisions = ["f16", "bf16"]
        if any(node.op_type in int8.PRODUCTS for node in nodes_in(self.plain.graph.graph)):
            precisions.append("int8")
        found = {}
        for precision in precisions:
            try:
                checks = self.checks_at(precision, samples)
                refuse_weak_checks(checks, precision)
                found[precision] = checks
            except (EvaluationError, UnstableError) as error:
                report(f"no tolerance for {precision}: {error}")
        return found

    def checks_at(self, precision: str, samples: Sequence[Sequence[Tensor]]) -> Checks:
        """For one lower precision. A check may be too weak to catch a gross fault."""
        runs, method = self._lowered_runs(precision, samples), _METHODS[precision]
        if self._precision == QUANTIZED:  # Its own quantizers still make most of the error.
            runs, precision = runs + self._own_runs, "int8"
            method += f", or {self._own_method}"
        return self._checks(runs, precision, method)

    def piece_checks(self, lowered_to: str | None) -> Checks:
        """For values within a model. One that rounding can overturn is left out."""
        runs, precision, method = self._own_runs, self._precision, self._own_method
        if lowered_to:
            runs = runs + self._lowered_runs(lowered_to, ())
            precision, method = lowered_to, _METHODS[lowered_to]
        if lowered_to in CALIBRATED:
            runs.append({name: _as_calibrated(values) for name, values in runs[-1].items()})
        found = {}
        for name in self._names:
            with suppress(UnstableError):
                check = self._check(name, runs, precision, method)
                may_move = is_integer(check.dtype) and check.tolerance.unchecked
                if not may_move:
                    found[name] = check
        return found

    @property
    def _own_method(self) -> str:
        return _METHODS[QUANTIZED] if self._precision == QUANTIZED else _NOISE

    def _first_runs(self) -> tuple[Engine, NamedTensors, list[NamedTensors]]:
        noisy = simulation.with_noise(self._evaluator.graph, self._precision)
        refusals = []
        for engine in ENGINES:
            try:
                (exact,) = self.plain.run(engine=engine)
                return engine, exact, self._evaluator.run(noisy, self._run_count, engine)
            except EvaluationError as error:
                refusals.append(str(error))
        raise EvaluationError("\n".join(refusals))

    def _run(self, model: ModelProto, times: int) -> list[NamedTensors]:
        return self._evaluator.run(model, times, self.engine)

    def _lowered_runs(
        self, precision: str, samples: Sequence[Sequence[Tensor]]
    ) -> list[NamedTensors]:
        model = self._evaluator.graph
        ranges: int8.Ranges = {}
        if precision in CALIBRATED and samples:
            names = simulation.calibrated_values(model, precision)
            ranges = int8.value_ranges(self.plain, names, samples, self.engine)
        return self._run(simulation.lowered(model, precision, ranges), self._run_count)

    def _checks(self, runs: Sequence[NamedTensors], precision: str, method: str) -> Checks:
        if simulation.has_untyped_values(self._evaluator.graph):
            runs = self._with_output_noise(runs, precision)
        checks = {name: self._check(name, runs, precision, method) for name in self._names}
        if ties.has_open_order(self._unordered):
            reversed_model = widened(ties.with_order(self._unordered, reverse=True), TO_F32)
            (results,) = self._run(reversed_model, 1)
            for name, check in checks.items():
                checks[name] = ties.check_in_any_order(check, results[name])
        for name, check in checks.items():
            # Ties and an open order both accept more than `derive_check` proved.
            if name in self._rankings or check.tolerance.unordered_axis is not None:
                checks[name] = proven(check, precision)
        return checks

    def _check(
        self, name: str, runs: Sequence[NamedTensors], precision: str, method: str
    ) -> Reference:
        dtype, exact = self._evaluator.output_types[name], self.exact[name]
        if ranking := self._rankings.get(name):
            scores = self._check(ranking.scores, runs, precision, method)
            indices = Reference(name, exact.shape, dtype, exact, Tolerance())
            return ties.check_with_ties(indices, scores, ranking.axis)
        return derive_check(name, dtype, exact, [run[name] for run in runs], precision, method)

    def _with_output_noise(
        self, runs: Sequence[NamedTensors], precision: str
    ) -> list[NamedTensors]:
        noisy_runs: list[NamedTensors] = [{} for _ in runs]
        for name, dtype in self._evaluator.output_types.items():
            if not is_integer(dtype) and precision in ("f16", "bf16"):
                dtype = DTYPES[precision]
            noisy = with_output_noise([run[name] for run in runs], dtype)
            for run, values in zip(noisy_runs, noisy, strict=True):
                run[name] = values
        return noisy_runs


def _as_calibrated(values: Tensor) -> Tensor:
    """A stack may keep any value in int8, and clips it to a range learnt from other samples."""
    if is_integer(values.dtype):
        return values
    limit = np.abs(values).max(initial=0) * _CALIBRATED_SHARE
    return int8.Levels.symmetric(limit).rounded(np.clip(values, -limit, limit))


def refuse_weak_checks(checks: Checks, precision: str) -> None:
    for name, check in checks.items():
        if faults := accepted_faults(check, precision):
            raise UnstableError(f"the check of '{name}' would accept {faults[0]}")
