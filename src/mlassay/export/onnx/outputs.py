"""From a model's results to the references and tolerances that its case stores."""

import io
import itertools
import math
from collections.abc import Mapping

import numpy as np

from mlassay.export.onnx.evaluator import Evaluator, Outputs
from mlassay.export.onnx.tolerances import Tolerances, lower_tolerances, own_tolerances
from mlassay.export.references import StoredOutput
from mlassay.numerics.element_types import Tensor, is_integer, type_name
from mlassay.spec.case_file import OutputSpec
from mlassay.system.download import Report
from mlassay.system.errors import UnfitError
from mlassay.tensors.onnx_graphs import element_type


def derive_outputs(
    evaluator: Evaluator,
    precision: str,
    report: Report,
    *,
    lowerable: bool,
    references: Outputs | None = None,
    prefix: str = "",
    most_kept: int | None = None,
) -> list[StoredOutput]:
    """`references` come from elsewhere than ONNX Runtime, which then only measures the errors."""
    tolerances: dict[str, Tolerances] = {}
    if references is None or not all(is_integer(v.dtype) for v in references.values()):
        (exact,) = evaluator.run()
        _refuse_useless(exact, evaluator)
        tolerances[precision] = own_tolerances(evaluator, exact, precision, report)
        tolerances |= lower_tolerances(evaluator, exact, report) if lowerable else {}
        references = references or exact
    return [
        _stored(
            info.name,
            type_name(element_type(info.type.tensor_type.elem_type)),
            references[info.name],
            f"{prefix}output_{index}.npy",
            tolerances,
            most_kept,
        )
        for index, info in enumerate(evaluator.graph.graph.output)
    ]


def npy_content(values: Tensor) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.array(values, order="C"))
    return stream.getvalue()


def _refuse_useless(exact: Outputs, evaluator: Evaluator) -> None:
    for name, values in exact.items():
        if np.isnan(values).any():
            raise UnfitError(f"'{name}' of {evaluator.origin} holds NaN; it needs other inputs")
    if not any(values.any() for values in exact.values()):
        raise UnfitError(f"{evaluator.origin} gives only zeros; it needs other inputs")


def _stored(
    name: str,
    dtype: str,
    values: Tensor,
    file: str,
    tolerances: Mapping[str, Tolerances],
    most_kept: int | None,
) -> StoredOutput:
    step = 1 if most_kept is None else _sample_step(values.size, most_kept)
    spec = OutputSpec(
        name=name,
        shape=values.shape,
        dtype=dtype,
        file=file,
        sample_step=step,
        tolerances={key: found[name] for key, found in tolerances.items() if name in found},
    )
    return StoredOutput(spec, npy_content(values if step == 1 else values.ravel()[::step]))


def _sample_step(count: int, most_kept: int) -> int:
    """A step that shares no factor with any side, so that the sample meets all rows and columns."""
    steps = itertools.count(max(1, math.ceil(count / most_kept)))
    return next(step for step in steps if math.gcd(step, count) == 1)
