"""Small models on which real stacks have real faults."""

import json
import os
import shutil
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from backends.onnx_support import write_onnx_case
from mlassay.machine.gpus import Gpu
from mlassay.machine.leases import file_name
from mlassay.numerics.seeded import seeded_tensor
from mlassay.pipeline.devices import DevicePool
from mlassay.pipeline.target import Target
from mlassay.records import Results, write_results
from mlassay.storage.files import is_held
from support import CHECKOUT, write_case

GFX90A = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx90a"]
SPARSE_MFMA = "sparse MFMA (smfmac) only supported on gfx942+"
CHAIN = ("math.absf", "math.sqrt", "math.exp", "arith.negf")


def values(name, shape, dtype=np.float32, spread=1.0):
    return seeded_tensor(0, name, shape, np.dtype(dtype), 0, spread)


def write_linears(folder, widths, dtype=np.float32, planted=None, **options):
    """A chain of linear layers with a tanh after each. The weight `planted` is then made wrong."""
    given = result = values("given", (2, widths[0]), dtype)
    nodes, weights, last = [], {}, "given"
    for number, shape in enumerate(zip(widths[1:], widths, strict=False)):
        weights[f"w{number}"] = weight = values(f"w{number}", shape, dtype, (3 / shape[1]) ** 0.5)
        weights[f"b{number}"] = bias = values(f"b{number}", shape[:1], dtype, 0.1)
        reads, product = [last, f"w{number}", f"b{number}"], f"linear{number}"
        nodes.append(helper.make_node("Gemm", reads, [product], product, transB=1))
        nodes.append(helper.make_node("Tanh", [product], [last := f"tanh{number}"], last))
        result = np.tanh(result @ weight.T + bias)
    if planted:
        weights[planted] = weights[planted] * dtype(1.1)
    write_onnx_case(folder, nodes, {"given": given}, {last: result}, weights, **options)
    return folder


def write_gelu(folder):
    """ONNX Runtime can fuse these nodes into a GELU, and then approximate that."""
    from scipy.special import erf

    given, weight = values("given", (8, 16), spread=2), values("w", (16, 16), spread=0.4)
    steps = [
        ("Neg", ["given"], "negated"),
        ("MatMul", ["negated", "w"], "product"),
        ("Div", ["product", "root"], "scaled"),
        ("Erf", ["scaled"], "erf"),
        ("Add", ["erf", "one"], "shifted"),
        ("Mul", ["product", "shifted"], "doubled"),
        ("Mul", ["doubled", "half"], "gelu"),
        ("Neg", ["gelu"], "y"),
    ]
    nodes = [helper.make_node(operator, reads, [name], name) for operator, reads, name in steps]
    scalars = {"root": 2**0.5, "one": 1, "half": 0.5}
    weights = {"w": weight} | {name: np.array(x, np.float32) for name, x in scalars.items()}
    product = -given @ weight
    result = -product * (erf(product / 2**0.5) + 1) / 2
    write_onnx_case(folder, nodes, {"given": given}, {"y": result}, weights)
    model = onnx.load(folder / "model.onnx")
    model.opset_import[0].version = 17  # Later ones have a GELU of their own, which stays exact.
    onnx.save(model, folder / "model.onnx")
    return folder


def write_ort_config(path, **options):
    section = {"providers": ["CPUExecutionProvider"], **options}
    path.write_text(json.dumps({"config_name": path.stem, "onnxruntime": section}))
    return path


APPROXIMATE = {"session_entries": {"optimization.enable_gelu_approximation": 1}}


def write_chain(folder, operations=CHAIN):
    """An MLIR case in builtin dialects, whose `main` calls a function of these operations."""
    vector = "tensor<4xf32>"
    steps = "".join(f"  %v{n + 1} = {op} %v{n} : {vector}\n" for n, op in enumerate(operations))
    source = (
        f"func.func private @forward(%v0: {vector}) -> {vector} {{\n{steps}"
        f"  return %v{len(operations)} : {vector}\n}}\n"
        f"func.func @main(%x: {vector}) -> {vector} {{\n"
        f"  %y = call @forward(%x) : ({vector}) -> {vector}\n  return %y : {vector}\n}}\n"
    )
    result = -np.exp(np.sqrt([1, 2, 3, 4]))  # What CHAIN gives.
    flags = f"--input=4xf32=-1 2 -3 4\n--expected_output=4xf32={' '.join(map(str, result))}\n"
    return write_case(folder, flags, source)


def write_edited_block(folder):
    """A group norm that subtracts its bias."""
    shutil.copytree(CHECKOUT / "suites/sdxl/blocks/group_norm", folder)
    source = folder / "model.mlir"
    source.write_text(source.read_text().replace("aten.add.Tensor", "aten.sub.Tensor"))
    return folder


def write_run(path, records):
    now = datetime.now(UTC)
    results = Results(file_format="mlassay_results_v1", started=now, seconds=1, records=records)
    write_results(path, results)


def watch_leases(monkeypatch, backend):
    """Give every target a GPU. Return, for each compile, whether it got the lease."""
    gpu, held, real_compile = Gpu("vulkan"), [], backend.compile
    lease = Path(os.environ["MLASSAY_LEASE_DIR"], file_name(gpu))

    def devices(target):
        return DevicePool([gpu], target.workspace.folder, lambda _: None)

    def compile_on_gpu(self, job):
        with job.lease_gpu():
            held.append(is_held(lease))
        return real_compile(self, job)

    monkeypatch.setattr(Target, "devices", property(cache(devices)))
    monkeypatch.setattr(backend, "compile", compile_on_gpu)
    return held
