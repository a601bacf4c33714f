"""Holding an output to a relative L2 error that a config states, in place of its tolerance."""

from dataclasses import replace

import numpy as np

from mlassay.numerics.compare import Reference, masks_in, norm
from mlassay.numerics.element_types import is_integer

_UNCHECKED = "only the whole output's error is bounded, by the config's max_relative_l2"


def with_error_bound(check: Reference, relative_l2: float) -> Reference:
    """One element may be off by as much as the whole. Integers keep the check that they have."""
    if is_integer(check.dtype):
        return check
    values = check.values.ravel()
    whole = norm(np.abs(values[~masks_in(values)]).astype(np.float64))
    update = {
        "atol": relative_l2 * whole,
        "relative_l2": relative_l2,
        "by_element": None,
        "unchecked": (_UNCHECKED,),
        "basis": "The config's max_relative_l2.",
    }
    return replace(check, tolerance=check.tolerance.model_copy(update=update), tightening=None)
