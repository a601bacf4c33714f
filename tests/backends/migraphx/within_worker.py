"""Checks that need the library in their own process: within_worker.py CHECK CASE LIBRARIES..."""

import ctypes
import sys
from pathlib import Path

from mlassay.backends.migraphx import worker
from mlassay.backends.migraphx.bindings import load_binding
from mlassay.backends.workers.serving import Log

check, folder, libraries = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
request = {
    "binding": "c",
    "libraries": libraries,
    "model": str(folder / "model.onnx"),
    "folder": str(folder),
    "target": "ref",
    "input_dims": {},
    "samples": None,
    "float_precision": "f16",
    "float_operators": ["all"],
    "offload_copy": True,
    "fast_math": True,
    "exhaustive_tune": False,
    "inputs": [
        {"name": "x", "file": str(folder / "x.bin"), "shape": [8, 16], "type": "f32"},
        {"name": "ids", "file": str(folder / "ids.bin"), "shape": [8], "type": "i64"},
    ],
}
migraphx = load_binding(request)
fresh, _ = worker.build(migraphx, request, Log(folder / "log"))


def output(program, **changes):
    (result,) = worker.evaluate(migraphx, program, request | changes)
    data = Path(result["file"]).read_bytes()
    assert any(data)
    return result, data


def loaded_and_fresh_agree():
    migraphx.save(fresh, str(folder / "program.mxr"))
    assert output(migraphx.load(str(folder / "program.mxr"))) == output(fresh)


class HostMemory:
    """Stands in for a GPU, with memory that `ref` can read."""

    def __init__(self):
        self.calls, self.blocks = [], []

    def allocate(self, size):
        self.blocks.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self.blocks[-1])

    def copy(self, target, source, size):
        self.calls.append("copy")
        ctypes.memmove(target, source, size)

    def synchronize(self):
        self.calls.append("synchronize")


def buffers_go_through_the_device():
    migraphx._hip = device = HostMemory()
    assert output(fresh, target="gpu", offload_copy=False) == output(fresh)
    assert device.calls == ["copy", "copy", "synchronize", "copy"]


globals()[check]()
