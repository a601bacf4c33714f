"""The process in which ONNX Runtime runs: quantize and make a session; or run or time one."""

import json
import re
import zlib
from collections import defaultdict
from pathlib import Path

from mlassay.backends.rocm import find_gpu, rocm_folder
from mlassay.backends.workers.serving import Json, Log, clocked, make_calls, serve

QUANTIZED_FILE = "quantized.onnx"
RANGES_FILE = "ranges.json"
_WARM_UP_RUNS = 2


def _describe(request: Json, _log: Log) -> Json:
    import onnxruntime as ort

    commit = re.search(r"git-commit-id=(\w+)", ort.get_build_info())
    libraries = sorted(Path(ort.__file__).parent.glob("capi/*.so*"))
    rocm = rocm_folder() / "lib"
    on_gpu = request["gpu_index"] is not None
    if on_gpu:
        libraries += sorted(rocm.glob("libmigraphx_c.so*"))
    return {
        "version": ort.__version__,
        "commit": commit[1] if commit else None,
        "providers": ort.get_available_providers(),
        "libraries": [(path.resolve().name, path.stat().st_size) for path in libraries],
        "checksums": [zlib.crc32(path.read_bytes()) for path in libraries],
        "gpu": find_gpu([str(rocm)], request["gpu_index"]) if on_gpu else {},
    }


def _calibrate(request: Json, log: Log) -> Json:
    from mlassay.backends.onnxruntime.quantizer import calibrate

    calibrate(request, Path(request["folder"], RANGES_FILE), log)
    return {}


def _quantize(request: Json, log: Log) -> Json:
    from mlassay.backends.onnxruntime.quantizer import quantize

    return {"counts": quantize(request, Path(request["folder"], QUANTIZED_FILE), log)}


def _compile(request: Json, log: Log) -> Json:
    from mlassay.backends.onnxruntime import sessions

    if folder := request.get("dump_to"):
        sessions.dump_levels(request, Path(folder))
    with log.phase("compile", "parse and compile", on_gpu=_on_gpu(request)):
        session = sessions.create_session(request)
    return {"nodes": sessions.nodes_by_provider(session)}


def _run(request: Json, log: Log) -> Json:
    from mlassay.backends.onnxruntime import sessions

    with log.phase("run", "load", on_gpu=_on_gpu(request)):
        session = sessions.create_session(request)
    inputs = {tensor["name"]: sessions.read_value(tensor) for tensor in request["inputs"]}
    names = [output.name for output in session.get_outputs()]

    def call(folder: Path) -> Json:
        values = dict(zip(names, session.run_with_ort_values(names, inputs), strict=True))
        return {
            name: sessions.write_value(values[name], folder / f"result_{index}.bin")
            for index, name in enumerate(request["outputs"])
        }

    return make_calls(request, log, call, on_gpu=_on_gpu(request))


def _measure(request: Json, log: Log) -> Json:
    from mlassay.backends.onnxruntime import sessions

    with log.phase("run", "load", on_gpu=_on_gpu(request)):
        profile = Path(request["folder"], "profile")
        session = sessions.create_session(request, profile)
    inputs = {tensor["name"]: sessions.read_value(tensor) for tensor in request["inputs"]}
    # The warm-up gives the kernels' times, so that the profiler is off while the clock runs.
    with log.phase("run", "warm up"):
        for _ in range(_WARM_UP_RUNS):
            session.run_with_ort_values(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    with log.phase("run", "measure"):
        latencies = clocked(lambda: session.run_with_ort_values(None, inputs), request["seconds"])
    return {"latencies_ms": latencies, **_kernel_times(events)}


def _on_gpu(request: Json) -> bool:
    first: str = next(iter(request["session"]["providers"]))
    return first != "CPUExecutionProvider"


def _kernel_times(events: list[Json]) -> Json:
    """Sum the last run's milliseconds and launches by operator."""
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    times: dict[str, float] = defaultdict(float)
    launches: dict[str, int] = defaultdict(int)
    for event in events:
        if event["ts"] >= start and event["name"].endswith("_kernel_time"):
            times[event["args"]["op_name"]] += event["dur"] / 1000
            launches[event["args"]["op_name"]] += 1
    return {"kernels_ms": times, "launches": launches}


def main() -> None:
    actions = (_describe, _calibrate, _quantize, _compile, _run, _measure)
    serve({action.__name__.lstrip("_"): action for action in actions})


if __name__ == "__main__":
    main()
