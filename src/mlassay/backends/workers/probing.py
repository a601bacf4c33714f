"""Trying a config before any test: its device, and a trivial model with an answer that is known."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlassay.backends.job import Job
from mlassay.backends.workers.serving import Json
from mlassay.cases.case import Argument, Invocation, OnnxModel
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.errors import NoDeviceError
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.tolerance import Tolerance

if TYPE_CHECKING:
    from onnx import GraphProto

_INPUT = np.linspace(-1, 2, 32, dtype=np.float32).reshape(4, 8)
_WEIGHT = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
# Wide enough for 8 bits, whatever the config.
_PRODUCT = Reference("y", (4, 8), _INPUT.dtype, _INPUT @ _WEIGHT, Tolerance(atol=0.25, rtol=0.1))

PROBE_SAMPLES = [{"x": _INPUT}]
PROBE_INVOCATION = Invocation(None, (Argument("x", _INPUT),), (_PRODUCT,))


def probe_model(job: Job) -> OnnxModel:
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, _INPUT.shape) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="product")
    graph = helper.make_graph([node], "probe", [x], [y], [numpy_helper.from_array(_WEIGHT, "w")])
    return stored_model(job, graph)


def stored_model(job: Job, graph: "GraphProto") -> OnnxModel:
    from onnx import helper

    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])

    def build(folder: Path) -> None:
        (folder / MODEL_FILE).write_bytes(model.SerializeToString())

    entry = job.cache.entry("onnx", model.SerializeToString().hex(), build)
    return OnnxModel(entry.folder / MODEL_FILE, entry.digests[MODEL_FILE])


def check_probe_result(results: list[Tensor | None], device: str | None) -> None:
    (result,) = results
    assert result is not None
    if not (verdict := compare(result, _PRODUCT)).matches:
        raise NoDeviceError(f"{device} gets a trivial model wrong: {verdict.details}")


def gpu_and_driver(gpu: Json, chip: str | None) -> tuple[str, str]:
    """Name the GPU that a worker found, if it is the one that the config is for."""
    if "absent" in gpu:
        wanted = f"AMD GPU ({chip})" if chip else "AMD GPU"
        raise NoDeviceError(
            f"no {wanted} is present: {gpu['absent']}. This config needs it even to compile."
        )
    if chip not in (None, gpu["chip"]):
        raise NoDeviceError(
            f"the config is for {chip}, but the GPU is {gpu['name']} ({gpu['chip']}); "
            "HIP_VISIBLE_DEVICES selects another"
        )
    return f"{gpu['name']}, {gpu['chip']}", gpu["driver"]
