"""How MIGraphX holds tensors: with any strides, never with rank 0, and 4 bits in a byte."""

from pathlib import Path

import numpy as np

from mlassay.backends.migraphx.worker import TYPE_NAMES
from mlassay.backends.workers.serving import Json
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, type_name

_OUR_NAMES = {theirs: ours for ours, theirs in TYPE_NAMES.items()}
_WIDENED = {"i4": np.int8, "ui4": np.uint8}


def widened(value: Tensor) -> Tensor:
    return value.astype(_WIDENED.get(type_name(value.dtype), value.dtype), copy=False)


def read_result(result: Json, expected: Shape) -> Tensor:
    dtype, lens = DTYPES[_OUR_NAMES[result["type"]]], result["lens"]
    strides = [stride * dtype.itemsize for stride in result["strides"]]
    tensor: Tensor = np.ndarray(lens, dtype, Path(result["file"]).read_bytes(), strides=strides)
    return tensor.copy().reshape(() if (expected, lens) == ((), [1]) else lens)
