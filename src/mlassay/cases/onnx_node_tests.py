"""The ONNX standard's operator tests, written as cases. They come from the `onnx` package."""

import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from mlassay.cases.builder import CaseBuilder
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer, to_bytes, type_name
from mlassay.numerics.tolerance import DEFAULT_ATOL, Tolerance

SAMPLE_ONE_IN = 40
_MODEL_FILE = "model.onnx"
_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")
# These cast floats that the integer type cannot hold, for which ONNX defines no result.
_UNDEFINED_CAST = re.compile(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24](_|$)")


class _NotTensorsError(Exception):
    """The test passes a value that the run tools have no way to take or give."""


def write_cases(root: Path) -> None:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # The tests divide by zero and overflow on purpose.
        tests = collect_testcases(None)  # type: ignore[arg-type,unused-ignore]
    for test in tests:
        case = CaseBuilder(onnx=_MODEL_FILE)
        # By a hash of the name, so that the sample stays put when the standard adds tests.
        if zlib.crc32(test.name.encode()) % SAMPLE_ONE_IN == 0:
            case.keys["marks"] = ("sample",)
        try:
            _add_data(case, test)
        except _NotTensorsError as error:
            case.keys["skip"] = str(error)
        case.write(root / test.name)


def _add_data(case: CaseBuilder, test: TestCase) -> None:
    """The references and tolerances are the standard's own, so none is derived."""
    assert test.model is not None
    assert test.data_sets
    graph, (given, expected) = test.model.graph, test.data_sets[0]
    inputs = list(_tensors(graph.input, given))
    outputs = list(_tensors(graph.output, expected))
    if _is_random(test, inputs) or _UNDEFINED_CAST.match(test.name):
        outputs = []  # The reference is only what numpy happened to give.
    case.files[_MODEL_FILE] = test.model.SerializeToString()
    case.keys.update(inputs=[], outputs=[])
    for index, (name, tensor) in enumerate(inputs):
        case.keys["inputs"].append(_add_tensor(case, f"input_{index}.bin", name, tensor))
    for index, (name, tensor) in enumerate(outputs):
        entry = _add_tensor(case, f"output_{index}.bin", name, tensor)
        case.keys["outputs"].append(entry | {"tolerances": _tolerances(test, tensor)})


def _tensors(declared: Any, values: Any) -> Iterator[tuple[str, Tensor]]:
    for info, value in zip(declared, values, strict=False):
        if not info.type.HasField("tensor_type"):
            raise _NotTensorsError("it takes or gives a sequence, a map or an optional")
        is_proto = isinstance(value, onnx.TensorProto)
        tensor = onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
        if type_name(tensor.dtype) not in DTYPES:
            kind = onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type).lower()
            raise _NotTensorsError(f"it takes or gives a tensor of {kind}")
        yield info.name, tensor


def _is_random(test: TestCase, inputs: list[tuple[str, Tensor]]) -> bool:
    assert test.model is not None
    operators = {node.op_type for node in test.model.graph.node}
    # In training mode, the third input, Dropout drops the share given by the second.
    drops = "Dropout" in operators and len(inputs) == 3 and inputs[1][1] > 0 and inputs[2][1]
    return bool(drops) or any(operator.startswith(_RANDOM_OPERATORS) for operator in operators)


def _add_tensor(case: CaseBuilder, file: str, name: str, tensor: Tensor) -> dict[str, Any]:
    case.files[file] = to_bytes(tensor)
    return {"name": name, "shape": tensor.shape, "dtype": type_name(tensor.dtype), "file": file}


def _tolerances(test: TestCase, tensor: Tensor) -> dict[str, Tolerance]:
    if is_integer(tensor.dtype):
        return {}
    if test.atol == 0:  # It is a test of tiny results, which any absolute tolerance would hide.
        return {"f32": Tolerance(rtol=test.rtol, basis="The ONNX test's own rtol, and no atol.")}
    # The standard's atol, 1e-7, is below the rounding error of one f32 sum near 1.
    atol = max(test.atol, DEFAULT_ATOL.get(type_name(tensor.dtype), 0.0))
    basis = "The ONNX test's own rtol, with the absolute tolerance of iree-run-module."
    return {"f32": Tolerance(atol=atol, rtol=test.rtol, basis=basis)}
