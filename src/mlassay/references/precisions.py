"""The names of precisions, and the least error that each must be allowed."""

from typing import Any

import numpy as np

from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES

QUANTIZED = "quantized"
"""The precision of a graph that holds its own quantizers."""
CALIBRATED = ("int8", "fp8")
"""The precisions whose scales a config learns from samples."""
COARSE_PRECISIONS = (QUANTIZED, *CALIBRATED)


def least_error(dtype: np.dtype[Any]) -> float:
    """Devices flush what is below the least normal number of f32, and f16 has few steps there."""
    subnormal = float(float_info(dtype).smallest_subnormal)
    return max(2 * subnormal, float(np.finfo(np.float32).smallest_normal))


def computed_in(check: Reference, precision: str) -> np.dtype[Any]:
    return DTYPES.get("f16" if precision in CALIBRATED else precision, check.dtype)


def least_error_at(check: Reference, precision: str) -> float:
    return max(least_error(check.dtype), least_error(computed_in(check, precision)))


def float_info(dtype: np.dtype[Any]) -> Any:
    if np.issubdtype(dtype, np.floating):
        return np.finfo(dtype)
    import ml_dtypes  # It takes half a second, which every command would pay.

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call,unused-ignore]
