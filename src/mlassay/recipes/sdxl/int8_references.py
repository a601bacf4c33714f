"""The checks of the f16 networks that meet int8: in a config's quantizer, or in their own graph."""

from dataclasses import replace

import numpy as np

from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.bounds import QUANTIZED, derive_check
from mlassay.references.outputs import Evaluation, StoredOutput, derive_output, store_output

_OWN_QUANTIZERS = "PyTorch's f16 against its f32, which rounds some values to another int8 level"
_LOWERED = "per-tensor int8 for each product's operands and result in PyTorch, and f16 elsewhere"


def quantized_output(case: str, evaluation: Evaluation) -> StoredOutput:
    """For a network that is quantized already."""
    tolerance = _tolerance(evaluation, evaluation.narrow, QUANTIZED, _OWN_QUANTIZERS)
    name, values = evaluation.name, evaluation.wide
    return store_output(case, "seeded", name, "f16", values, tolerance, judged_as=QUANTIZED)


def output_for_int8_configs(case: str, evaluation: Evaluation, as_int8: Tensor) -> StoredOutput:
    """For a float network: its own check, and one from `as_int8`, the simulation's result."""
    own = derive_output(case, "seeded", "f16", evaluation)
    tolerance = _tolerance(evaluation, as_int8, "int8", _LOWERED)
    name, values = evaluation.name, evaluation.wide
    lowered = store_output(case, "seeded", name, "f16", values, tolerance, judged_as="int8")
    tolerances = own.spec.tolerances | {"int8": lowered.spec.tolerances["f16"]}
    return replace(own, spec=own.spec.model_copy(update={"tolerances": tolerances}))


def _tolerance(evaluation: Evaluation, run: Tensor, precision: str, method: str) -> Tolerance:
    """One run says too little for bounds by element, so only those of the whole are kept."""
    runs = [run.astype(np.float32)]
    check = derive_check(evaluation.name, DTYPES["f16"], evaluation.wide, runs, precision, method)
    return check.tolerance
