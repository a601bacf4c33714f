"""How far an output may be from its reference."""

from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from mlassay.numerics.element_types import type_name

Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PartsKey = Annotated[str, Field(pattern=r"^(whole|smallest|axis (0|[1-9]\d*))$")]

# The defaults of iree-run-module, which users' suites were written against.
DEFAULT_RTOL = 1e-5
DEFAULT_ATOL = {"f16": 1e-3, "bf16": 1e-2, "f32": 1e-4, "f64": 1e-4}


class Tolerance(BaseModel):
    """Every element is within `atol + rtol * |expected|`, and the whole within `relative_l2`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    atol: Bound = 0.0
    rtol: Bound = 0.0
    relative_l2: Bound | None = None
    by_element: str | None = Field(
        None,
        description="An .npz file. Its array 'tightening' holds a k for each element of the "
        "reference, whose atol is divided by 2^(k/2). Its array 'ties' holds pairs of a flat "
        "position and an integer that is right there. Its array 'sum_bounds' holds how far each "
        "of the output's 'block_sums' may be off.",
    )
    gains: dict[PartsKey, Bound] = Field(
        {},
        description="How far from 1 the result's least-squares gain over the reference may be, "
        "beyond 8 standard errors: in the 'whole' output, its 'smallest' 10% of values, or each "
        "slice along 'axis N'.",
    )
    saturates_at: Bound | None = Field(
        None, description="Values of this size and beyond, infinity too, count as equal."
    )
    unordered_axis: int | None = Field(
        None, ge=0, description="An axis along which the model leaves the order open."
    )
    unchecked: tuple[str, ...] = Field((), description="The faults that this check cannot see.")
    basis: str = Field("", description="How the figures were derived.")


def default_tolerance(dtype: np.dtype[Any]) -> Tolerance:
    """Return the tool's default. Types for which it has none compare exactly."""
    atol = DEFAULT_ATOL.get(type_name(dtype))
    return Tolerance() if atol is None else Tolerance(atol=atol, rtol=DEFAULT_RTOL)
