"""Reading the results that the worker wrote, which MIGraphX may lay out with any strides."""

from pathlib import Path

import numpy as np

from mlassay.backends.migraphx.worker import TYPE_NAMES
from mlassay.backends.workers.serving import Json
from mlassay.numerics.element_types import DTYPES, Shape, Tensor

_DTYPES = {theirs: DTYPES[ours] for ours, theirs in TYPE_NAMES.items()}


def read_result(result: Json, expected: Shape) -> Tensor:
    dtype, lens = _DTYPES[result["type"]], result["lens"]
    strides = [stride * dtype.itemsize for stride in result["strides"]]
    tensor: Tensor = np.ndarray(lens, dtype, Path(result["file"]).read_bytes(), strides=strides)
    # MIGraphX has no rank 0: a scalar has the shape [1].
    return tensor.copy().reshape(() if (expected, lens) == ((), [1]) else lens)
