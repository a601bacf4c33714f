"""The one rule for the tolerances of ONNX cases: a multiple of the error of a simulation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import ml_dtypes
import numpy as np
from onnx.version_converter import ConvertError

from mlassay.export.onnx import simulation
from mlassay.export.onnx.evaluator import EvaluationError, Evaluator, Outputs
from mlassay.export.references import MARGIN, two_digits
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer
from mlassay.numerics.tolerance import Tolerance
from mlassay.system.download import Report
from mlassay.system.errors import UnfitError

QUANTIZED = "quantized"
"""The precision of a graph that holds its own quantizers."""
INT8_L2_MARGIN = 2
"""Quantization noise averages out over a tensor, and varies less between stacks than rounding."""

_NOISY_RUNS = 4
_CALIBRATED_SHARE = 0.9
_INT8 = (QUANTIZED, "int8")
_NOISE = f"noise on each sum and approximation ({simulation.F32_STEPS} steps of f32, 1 of f16)"
_METHODS = {
    QUANTIZED: f"{_NOISE} and of {simulation.QUANTIZER_NOISE:g} before each quantizer",
    "f16": "rounding every value to f16",
    "bf16": "rounding every value to bf16",
    "int8": "per-tensor int8 for each product's operands and result, then rounding to f16",
}

Tolerances = dict[str, Tolerance]
"""By the name of a floating-point output."""


def own_tolerances(
    evaluator: Evaluator, exact: Outputs, precision: str, report: Report
) -> Tolerances:
    """For the model as it is written."""
    runs, method = _noisy_runs(evaluator, precision)
    found = _from_runs(exact, runs, precision, method)
    for name, tolerance in found.items():
        if "zeros" in _accepted(exact[name], tolerance, precision):
            raise UnfitError(
                f"'{name}' of {evaluator.origin} depends so much on rounding that zeros would "
                f"pass its check, with these inputs. Its tolerance: {tolerance.basis}"
            )
    for obstacle in _obstacles(exact, runs, found, precision):
        report(f"warning: {obstacle}")
    return found


def lower_tolerances(evaluator: Evaluator, exact: Outputs, report: Report) -> dict[str, Tolerances]:
    """For an f32 model under configs that lower it, at each precision where a check can fail."""
    found = {}
    has_products = any(node.op_type in simulation.PRODUCTS for node in evaluator.graph.graph.node)
    for precision in ("f16", "bf16", "int8") if has_products else ("f16", "bf16"):
        try:
            runs = evaluator.run(simulation.lowered(evaluator.graph, precision))
            tolerances = _from_runs(exact, runs, precision, _METHODS[precision])
            obstacle = next(_obstacles(exact, runs, tolerances, precision), None)
        except (EvaluationError, ConvertError, RuntimeError, UnfitError) as error:
            obstacle = str(error)
        if obstacle:
            report(f"no tolerance for {precision}: {obstacle}")
        else:
            found[precision] = tolerances
    return found


def piece_tolerances(
    evaluator: Evaluator, exact: Outputs, precision: str, lowered_to: str | None
) -> Tolerances:
    """For values within a model, integers too. One that rounding can overturn is left out."""
    runs, method = _noisy_runs(evaluator, precision)
    if lowered_to:
        runs += evaluator.run(simulation.lowered(evaluator.graph, lowered_to))
        precision, method = lowered_to, _METHODS[lowered_to]
    found = {}
    for name, values in exact.items():
        results = [run[name] for run in runs]
        if not is_integer(values.dtype):
            if lowered_to == "int8":
                results.append(_as_calibrated(results[-1]))
            with suppress(UnfitError):
                found[name] = _tolerance(name, values, results, precision, method)
        elif all(np.array_equal(values, result) for result in results):
            found[name] = Tolerance()
    return found


def _as_calibrated(values: Tensor) -> Tensor:
    """A stack may keep any value in int8, and clips it to a range learnt from other samples."""
    limit = np.abs(values).max(initial=0) * _CALIBRATED_SHARE or 1
    levels: Tensor = np.round(np.clip(values / limit, -1, 1) * 127) * limit / 127
    return levels


def _noisy_runs(evaluator: Evaluator, precision: str) -> tuple[list[Outputs], str]:
    quantized = precision == QUANTIZED
    noisy = simulation.with_noise(evaluator.graph, quantized=quantized)
    return evaluator.run(noisy, _NOISY_RUNS), _METHODS[QUANTIZED] if quantized else _NOISE


def _obstacles(
    exact: Outputs, runs: Sequence[Outputs], found: Tolerances, precision: str
) -> Iterator[str]:
    for name, values in exact.items():
        if name in found:
            for wrong in _accepted(values, found[name], precision):
                yield f"the check of '{name}' would accept {wrong}"
        elif not all(np.array_equal(values, run[name]) for run in runs):
            yield f"the integers of '{name}' change with rounding"


def _from_runs(exact: Outputs, runs: Sequence[Outputs], precision: str, method: str) -> Tolerances:
    return {
        name: _tolerance(name, values, [run[name] for run in runs], precision, method)
        for name, values in exact.items()
        if not is_integer(values.dtype)
    }


def _tolerance(
    name: str, exact: Tensor, runs: Sequence[Tensor], precision: str, method: str
) -> Tolerance:
    finite = np.isfinite(exact)
    if any(run.shape != exact.shape or not np.isfinite(run[finite]).all() for run in runs):
        raise UnfitError(f"'{name}' changes its shape, or is not finite, after {method}")
    wide = exact[finite].astype(np.float64)
    errors = [np.abs(run[finite] - wide) for run in runs]
    types = [exact.dtype, DTYPES.get("f16" if precision == "int8" else precision, exact.dtype)]
    step = max(float(ml_dtypes.finfo(dtype).eps) for dtype in types)  # type: ignore[no-untyped-call]
    largest = max(float(error.max(initial=0.0)) for error in errors)
    relative_l2 = max(math.sqrt((error**2).sum() / ((wide**2).sum() or 1.0)) for error in errors)
    relative_l2 = max(relative_l2, step / 2)  # A few values can all be exact by chance.
    l2_margin = INT8_L2_MARGIN if precision in _INT8 else MARGIN
    return Tolerance(
        atol=two_digits(MARGIN * largest),
        rtol=two_digits(step),
        relative_l2=two_digits(l2_margin * relative_l2),
        basis=f"{MARGIN} times the largest error, {largest:.3g}, and {l2_margin} times the "
        f"relative L2 error, {relative_l2:.3g}, that come from {method}.",
    )


def _accepted(values: Tensor, tolerance: Tolerance, precision: str) -> list[str]:
    """Name the wrong answers that the tolerance would let through."""
    reference = Reference("", values.shape, values.dtype, values, tolerance)
    factor, scaled = (0.5, "half the values") if precision in _INT8 else (1.05, "a 5% scale")
    wrong: Mapping[str, Tensor] = {
        "zeros": np.zeros_like(values),
        scaled: np.asarray(values * factor, values.dtype),
        "a transposed output": _transposed(values),
    }
    return [
        what
        for what, answer in wrong.items()
        if not np.array_equal(answer, values) and compare(answer, reference).matches
    ]


def _transposed(values: Tensor) -> Tensor:
    squeezed = values.squeeze()
    return squeezed.swapaxes(-1, -2).reshape(values.shape) if squeezed.ndim > 1 else values
