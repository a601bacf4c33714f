"""The process in which PyTorch runs: compile a model, run it, or time it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlassay.backends.workers.serving import (
    WARM_UP_SHARE,
    CaseError,
    Json,
    Log,
    MachineError,
    clocked,
    make_calls,
    serve,
)

ARTIFACTS_FILE = "artifacts.bin"
_WARM_UP_RUNS = 3
"""A CUDA graph is recorded in the second run, and first replayed in the third."""


def _describe(request: Json, _log: Log) -> Json:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise MachineError(f"{error}; install it with: pip install 'mlassay[pytorch]'") from error

    found = {"version": str(torch.__version__), "commit": torch.version.git_version}
    if not request["wants_gpu"]:
        return found
    api = "hip" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
    if api != request["device"]:
        return found | {"absent": f"PyTorch {torch.__version__} is built for '{api}'"}
    if not torch.cuda.is_available():
        return found | {"absent": "PyTorch finds none"}
    gpu = torch.cuda.get_device_properties(0)
    chip = gpu.gcnArchName.partition(":")[0] if api == "hip" else f"sm_{gpu.major}{gpu.minor}"
    driver = f"{api} {torch.version.hip or torch.version.cuda}"
    return found | {"name": gpu.name, "chip": chip, "driver": driver}


def _compile(request: Json, log: Log) -> Json:
    """Compile for the declared shapes, and keep what spares later processes that work."""
    import torch

    from mlassay.backends.pytorch import graphs

    device = _set_up(request)
    with log.phase("compile", "torch.compile", on_gpu=device != "cpu"):
        for function in json.loads(Path(request["graph"]).read_bytes()).values():
            module = graphs.build_module(function, lambda node: graphs.filled(node, 1), device)
            inputs = [graphs.filled(declared, 0).to(device) for declared in function["inputs"]]
            _caller(module, inputs, request)()
    artifacts = torch.compiler.save_cache_artifacts()
    Path(request["folder"], ARTIFACTS_FILE).write_bytes(artifacts[0] if artifacts else b"")
    return {}


def run(request: Json, log: Log) -> Json:
    from mlassay.backends.pytorch import graphs

    call = _load(request, log)

    def call_and_write(folder: Path) -> list[Json]:
        return [graphs.write_tensor(x, folder / f"result_{n}.bin") for n, x in enumerate(call())]

    return make_calls(request, log, call_and_write, on_gpu=request["device"] != "cpu")


def _measure(request: Json, log: Log) -> Json:
    call, seconds = _load(request, log), request["seconds"]
    with log.phase("run", "warm up"):
        for _ in range(_WARM_UP_RUNS if request["compile"] else 1):
            call()
        clocked(call, WARM_UP_SHARE * seconds)
    with log.phase("run", "measure"):
        return {"latencies_ms": clocked(call, seconds)}


def _measure_together(request: Json, log: Log) -> Json:
    listed = json.loads(Path(request["listed"]).read_bytes())
    return {"each": [_measure(request | one, log) for one in listed]}


def _set_up(request: Json) -> str:
    """Return PyTorch's name for the device, which is `cuda` for AMD's too."""
    import torch

    torch.set_grad_enabled(False)
    # By default, convolutions in f32 keep only 10 bits of each factor.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if request["threads"]:
        torch.set_num_threads(request["threads"])
    if request["compile"]:
        # The run's own: the user's cache would make a compile seem to cost nothing.
        run_folder = Path(request["log"]).absolute().parents[1]
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(run_folder / "inductor")
    return "cpu" if request["device"] == "cpu" else "cuda"


def _load(request: Json, log: Log) -> Callable[[], Any]:
    import torch

    from mlassay.backends.pytorch import graphs

    device = _set_up(request)
    with log.phase("run", "load", on_gpu=device != "cpu"):
        function = _function(request)
        module = graphs.build_module(function, graphs.ParameterSource(request["weights"]), device)
        inputs = [graphs.read_tensor(entry).to(device) for entry in request["inputs"]]
        if request["compile"] and (artifacts := Path(request["artifacts"]).read_bytes()):
            torch.compiler.load_cache_artifacts(artifacts)
    return _caller(module, inputs, request)


def _function(request: Json) -> Json:
    """Return the function to call, after checking the inputs, so that PyTorch is not blamed."""
    functions: dict[str, Json] = json.loads(Path(request["graph"]).read_bytes())
    name = (request["function"] or "").rpartition(".")[2]
    if not name and len(functions) == 1:
        (name,) = functions
    if name not in functions:
        raise CaseError(f"the case must name one of the functions {', '.join(functions)}")
    declared, given = functions[name]["inputs"], request["inputs"]
    if len(declared) != len(given):
        raise CaseError(f"the model takes {len(declared)} inputs, and the case has {len(given)}")
    for wanted, entry in zip(declared, given, strict=True):
        sizes = zip(wanted["shape"], entry["shape"], strict=False)
        fits = len(wanted["shape"]) == len(entry["shape"]) and all(a in (None, b) for a, b in sizes)
        if not fits or wanted["type"] != entry["type"]:
            raise CaseError(
                f"the case gives '{entry['name']}' as {entry['type']} {entry['shape']}, but the "
                f"model takes {wanted['type']} {wanted['shape']}"
            )
    return functions[name]


def _caller(module: Any, inputs: list[Any], request: Json) -> Callable[[], Any]:
    """Return one whole call. As with IREE's timer, it ends when the device has finished."""
    import torch

    forward, on_gpu = module.forward, request["device"] != "cpu"
    if request["compile"]:
        torch.compiler.reset()  # Of an earlier module, which may hold on to its memory.
        # With the whole graph or not at all, so that no part runs eagerly unnoticed.
        forward = torch.compile(module, mode=request["compile"], fullgraph=True, dynamic=False)

    def call() -> Any:
        try:
            results = forward(*inputs)
        except (AssertionError, IndexError, TypeError, ValueError) as error:
            raise RuntimeError(str(error)) from error  # Its operators refuse with these too.
        if on_gpu:
            torch.cuda.synchronize()
        return results

    return call


def main() -> None:
    actions = (_describe, _compile, run, _measure, _measure_together)
    serve({action.__name__.lstrip("_"): action for action in actions})


if __name__ == "__main__":
    main()
