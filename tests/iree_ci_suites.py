"""Tests in the formats of IREE's CI, whose files lie on a loopback server."""

import io
import json
import uuid

import numpy as np

import mlassay
from mlassay.cases.walk import find_cases
from mlassay.storage.cache import Cache, default_cache_root
from support import CPU_FLAGS

HIP_FLAGS = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx90a"]
SCALE = """\
module @scale {
  util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %w = util.global.load @w : tensor<4xf32>
    %y = arith.mulf %x, %w : tensor<4xf32>
    return %y : tensor<4xf32>
  }
}
"""
TWICE = """\
module @twice {
  func.func private @scale.main(tensor<4xf32>) -> tensor<4xf32>
  func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = func.call @scale.main(%x) : (tensor<4xf32>) -> tensor<4xf32>
    %z = func.call @scale.main(%y) : (tensor<4xf32>) -> tensor<4xf32>
    return %z : tensor<4xf32>
  }
}
"""
QUICK = ["--benchmark_min_time=2x", "--benchmark_repetitions=3"]
X, W = np.array([1, -2, 3, -4], np.float32), np.array([2, 3, 4, 5], np.float32)


def npy(tensor):
    np.save(file := io.BytesIO(), tensor)
    return file.getvalue()


def verdicts(results):
    """By each test's own name, how far it got or what stopped it."""
    return {
        record.name.rpartition("/")[2]: record.failure.cause
        if record.failure and not record.outcome.green
        else f"{record.outcome}, {record.extent}"
        for record in results.records
    }


class Suites:
    def __init__(self, root, server):
        from safetensors.numpy import save

        self.root, self.server = root, server
        self._prefix = uuid.uuid4().hex  # A port may come again, and the cache is shared.
        self.scale, self.twice = (
            self.serve("a/model.mlir", SCALE),
            self.serve("b/model.mlir", TWICE),
        )
        self.weights = self.serve("weights.safetensors", save({"w": W}))
        self.x, self.y = self.serve("x.bin", X.tobytes()), self.serve("y.npy", npy(X * W))

    def serve(self, name, content):
        name = f"{self._prefix}/{name}"
        self.server.files[name] = content.encode() if isinstance(content, str) else content
        return self.server.url(name)

    def write(self, name, **keys):
        """Write a JSON file without the keys that are None."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({k: v for k, v in keys.items() if v is not None}, indent=2))
        return path

    def module(self, name="scale", mlir=None, flags=CPU_FLAGS):
        path = f"torch_models/net/modules/{name}.json"
        self.write(path, mlir=mlir or self.scale, compiler_flags=flags)
        return f"net/modules/{name}"

    def torch_model(self, name, kind="quality", flags=(), **changes):
        keys = {"type": kind, "markers": ["cpu"]}
        if kind == "compstat":
            keys["module"] = changes.get("module") or self.module()
        else:
            keys |= {
                "modules": changes.get("modules") or [self.module()],
                "weights": [{"type": "url", "scope": "model", "url": self.weights}],
                "inputs": [{"url": self.x, "value": "4xf32"}],
                "expected_outputs": [{"url": self.y}] if kind == "quality" else None,
                "run_args": ["--function=main", "--device=local-sync", *flags],
            }
            keys["run_args"] += QUICK if kind == "benchmark" else []
        return self.write(f"torch_models/net/{name}.json", **keys | changes)

    def sharktank_quality(self, name="scale_cpu", **changes):
        keys = {
            "mlir": self.scale,
            "compiler_flags": CPU_FLAGS,
            "real_weights": self.weights,
            "device": "local-sync",
            "run_function": "main",
            "inputs": [{"source": self.x, "value": "4xf32"}],
            "outputs": [{"source": self.y}],
        }
        return self.write(f"sharktank/quality_tests/net/{name}.json", **keys | changes)

    def sharktank_benchmark(self, name="scale_cpu", **changes):
        keys = {
            "inputs": ["4xf32"],
            "function_run": "main",
            "device": "local-sync",
            "benchmark_flags": QUICK,
        }
        return self.write(f"sharktank/benchmarks/net/{name}.json", **keys | changes)

    def cases(self, folder):
        found = find_cases([self.root / folder], Cache(default_cache_root()))
        return {case.variant or case.folder.name: case for case in found}

    def run(self, folder, **options):
        return mlassay.run(self.root / folder, **options)
