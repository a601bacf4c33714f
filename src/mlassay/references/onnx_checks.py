"""The one rule for the checks of ONNX cases: a multiple of the errors of a simulation."""

from collections.abc import Iterator, Sequence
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
from mlassay.references import simulation, ties
from mlassay.references.evaluator import (
    ENGINES,
    TO_F32,
    EvaluationError,
    Evaluator,
    Outputs,
    element_count,
    upgraded,
    widened,
)
from mlassay.references.int8 import value_ranges
from mlassay.references.noise import F32_STEPS, with_output_noise
from mlassay.references.tolerances import (
    QUANTIZED,
    Checks,
    UnstableError,
    accepted_faults,
    derive_check,
    refuse_useless_checks,
    refuse_useless_outputs,
)
from mlassay.references.witnesses import Witness, Witnesses
from mlassay.storage.download import Report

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
}


class Simulator:
    """Runs one model, with one set of inputs, exactly and with the errors of each precision.

    Attributes:
        plain: The model as the engines run it: in f32 for f16 and bf16, and with sorted rankings.
        engine: The first engine that can run the simulation.
        exact: That engine's results without errors.
    """

    def __init__(self, evaluator: Evaluator, precision: str, most_runs: int = _MOST_RUNS) -> None:
        self._precision = precision
        self._unordered = model = deepcopy(upgraded(evaluator.graph, _OPSET_WITH_BF16))
        self._rankings = ties.expose_scores(model)
        if ties.has_open_order(model):
            model = ties.with_order(model, reverse=False)
        self.evaluator = replace(evaluator, graph=model)
        self.plain = widened(model, TO_F32)
        self._names = list(evaluator.output_types)
        affordable = _ELEMENTS_IN_ALL_RUNS // max(element_count(model), 1)
        self._run_count = min(max(affordable, _FEWEST_RUNS), most_runs)
        noisy, refusals = simulation.with_noise(model, precision), []
        for self.engine in ENGINES:
            try:
                (self.exact,) = self._run(self.plain, 1)
                self._own_runs = self._run(noisy, self._run_count)
                return
            except EvaluationError as error:
                refusals.append(str(error))
        raise EvaluationError("\n".join(refusals))

    def own_checks(self) -> Checks:
        """For the model as it is written."""
        return self._checks(self._own_runs, self._precision, self._own_method)

    def lower_checks(
        self, samples: Sequence[Sequence[Tensor]], report: Report
    ) -> dict[str, Checks]:
        """For configs that lower an f32 model, at each precision where a check can fail.

        `samples` are the inputs on which int8 will be calibrated.
        """
        found = {}
        has_products = any(n.op_type in simulation.PRODUCTS for n in nodes_in(self.plain.graph))
        for precision in ("f16", "bf16", "int8") if has_products else ("f16", "bf16"):
            try:
                runs = self._lowered_runs(precision, samples)
                checks = self._checks(runs, precision, _METHODS[precision])
                obstacle = next(_obstacles(checks, precision), None)
            except (EvaluationError, UnstableError) as error:
                obstacle = str(error)
            if obstacle:
                report(f"no tolerance for {precision}: {obstacle}")
            else:
                found[precision] = checks
        return found

    def piece_checks(self, lowered_to: str | None) -> Checks:
        """For values within a model. One that rounding can overturn is left out."""
        runs, precision, method = self._own_runs, self._precision, self._own_method
        if lowered_to:
            runs = runs + self._lowered_runs(lowered_to, ())
            precision, method = lowered_to, _METHODS[lowered_to]
        if lowered_to == "int8":
            runs.append({name: _as_calibrated(values) for name, values in runs[-1].items()})
        found = {}
        for name in self._names:
            with suppress(UnstableError):
                check = self._check(name, runs, precision, method)
                if not check.tolerance.unchecked:
                    found[name] = check
        return found

    @property
    def _own_method(self) -> str:
        return _METHODS[QUANTIZED] if self._precision == QUANTIZED else _NOISE

    def _run(self, model: ModelProto, times: int) -> list[Outputs]:
        return self.evaluator.run(model, times, self.engine)

    def _lowered_runs(self, precision: str, samples: Sequence[Sequence[Tensor]]) -> list[Outputs]:
        model = self.evaluator.graph
        ranges: simulation.Ranges = {}
        if precision == "int8" and samples:
            products = [node for node in model.graph.node if node.op_type in simulation.PRODUCTS]
            plain = replace(self.evaluator, graph=self.plain)
            ranges = value_ranges(plain, products, samples, self.engine)
        return self._run(simulation.lowered(model, precision, ranges), self._run_count)

    def _checks(self, runs: Sequence[Outputs], precision: str, method: str) -> Checks:
        if simulation.has_untyped_values(self.evaluator.graph):
            runs = self._with_output_noise(runs, precision)
        checks = {name: self._check(name, runs, precision, method) for name in self._names}
        if ties.has_open_order(self._unordered):
            reversed_model = widened(ties.with_order(self._unordered, reverse=True), TO_F32)
            (results,) = self._run(reversed_model, 1)
            return {name: ties.check_in_any_order(checks[name], results[name]) for name in checks}
        return checks

    def _check(self, name: str, runs: Sequence[Outputs], precision: str, method: str) -> Reference:
        dtype, exact = self.evaluator.output_types[name], self.exact[name]
        if ranking := self._rankings.get(name):
            scores = self._check(ranking.scores, runs, precision, method)
            indices = Reference(name, exact.shape, dtype, exact, Tolerance())
            return ties.check_with_ties(indices, scores, ranking.axis)
        return derive_check(name, dtype, exact, [run[name] for run in runs], precision, method)

    def _with_output_noise(self, runs: Sequence[Outputs], precision: str) -> list[Outputs]:
        noisy = {}
        for name, dtype in self.evaluator.output_types.items():
            if not is_integer(dtype) and precision in ("f16", "bf16"):
                dtype = DTYPES[precision]
            noisy[name] = with_output_noise([run[name] for run in runs], dtype)
        return [{name: noisy[name][number] for name in noisy} for number in range(len(runs))]


def _as_calibrated(values: Tensor) -> Tensor:
    """A stack may keep any value in int8, and clips it to a range learnt from other samples."""
    if is_integer(values.dtype):
        return values
    limit = np.abs(values).max(initial=0) * _CALIBRATED_SHARE or 1
    levels: Tensor = np.round(np.clip(values / limit, -1, 1) * 127) * limit / 127
    return levels


def _obstacles(checks: Checks, precision: str) -> Iterator[str]:
    for name, check in checks.items():
        for fault in accepted_faults(check, precision):
            yield f"the check of '{name}' would accept {fault}"


def derive_checks(
    evaluator: Evaluator,
    precision: str,
    report: Report,
    *,
    lowerable: bool,
    given: Sequence[Witness] = (),
    trusted: str | None = None,
    samples: Sequence[Sequence[Tensor]] = (),
) -> dict[str, Checks]:
    """Return the checks of all outputs by precision, the model's own first.

    `given` are results from elsewhere than the ONNX engines. `samples` are the inputs on which a
    config that quantizes will calibrate.
    """
    simulator, origin = Simulator(evaluator, precision), evaluator.origin
    refuse_useless_outputs({name: simulator.exact[name] for name in evaluator.output_types}, origin)
    try:
        own = simulator.own_checks()
    except UnstableError as error:
        raise UnfitError(f"{origin} cannot be checked with these inputs: {error}") from error
    refuse_useless_checks(own, precision, origin)
    witnesses = Witnesses(simulator, list(given), trusted)
    own = {name: witnesses.settle(check) for name, check in own.items()}
    found = {precision: own}
    if lowerable:
        for lower, checks in simulator.lower_checks(samples, report).items():
            found[lower] = {name: replace(checks[name], values=own[name].values) for name in own}
    return found
