"""The process in which ONNX Runtime runs: quantize and make a session; or run or time one."""

import json
import re
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from mlassay.backends.rocm import find_gpu, rocm_folder
from mlassay.backends.workers.serving import Json, Log, call_in_turn, clocked, make_calls, serve

QUANTIZED_FILE = "quantized.onnx"
RANGES_FILE = "ranges.json"
_WARM_UP_RUNS = 2


def _describe(request: Json, _log: Log) -> Json:
    import onnxruntime as ort

    commit = re.search(r"git-commit-id=(\w+)", ort.get_build_info())
    libraries = sorted(Path(ort.__file__).parent.glob("capi/*.so*"))
    rocm = rocm_folder() / "lib"
    on_gpu = request["gpu_index"] is not None
    if on_gpu:  # The first is only a wrapper round the others.
        libraries += sorted(rocm.glob("libmigraphx_c.so*"))
        libraries += sorted({path.resolve() for path in rocm.glob("migraphx/lib/*.so*")})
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


class _Sessions:
    """A session for the request's model, or for each of its parts, and their call."""

    def __init__(self, request: Json, profile: Path | None = None) -> None:
        from mlassay.backends.onnxruntime import sessions

        self.parts = []
        for index, part in enumerate(request.get("parts", [request])):
            prefix = profile and profile.with_suffix(f".{index}")
            self.parts.append(sessions.create_session(request | part, prefix))
        self._inputs = {tensor["name"]: sessions.read_value(tensor) for tensor in request["inputs"]}
        self._runs = [partial(session.run_with_ort_values, None) for session in self.parts]
        self._calls = request.get("calls")
        self.called = [call["part"] for call in self._calls] if self._calls else [0]
        self.outputs = [output.name for output in self.parts[0].get_outputs()]
        if self._calls:
            self.outputs = self._calls[-1]["outputs"]

    def run(self) -> Any:
        if self._calls:
            return call_in_turn(self._calls, self._runs, self._inputs)
        return self._runs[0](self._inputs)


def _run(request: Json, log: Log) -> Json:
    from mlassay.backends.onnxruntime import sessions

    with log.phase("run", "load", on_gpu=_on_gpu(request)):
        loaded = _Sessions(request)

    def call(folder: Path) -> Json:
        values = dict(zip(loaded.outputs, loaded.run(), strict=True))
        return {
            name: sessions.write_value(values[name], folder / f"result_{index}.bin")
            for index, name in enumerate(request["outputs"])
        }

    return make_calls(request, log, call, on_gpu=_on_gpu(request))


def _measure(request: Json, log: Log) -> Json:
    with log.phase("run", "load", on_gpu=_on_gpu(request)):
        loaded = _Sessions(request, Path(request["folder"], "profile"))
    # The warm-up gives the kernels' times, so that the profiler is off while the clock runs.
    with log.phase("run", "warm up"):
        for _ in range(_WARM_UP_RUNS):
            loaded.run()
        by_part = [_last_run(session.end_profiling()) for session in loaded.parts]
        events = [event for part in loaded.called for event in by_part[part]]
    with log.phase("run", "measure"):
        latencies = clocked(loaded.run, request["seconds"])
    return {"latencies_ms": latencies, **_kernel_times(events)}


def _on_gpu(request: Json) -> bool:
    first: str = next(iter(request["session"]["providers"]))
    return first != "CPUExecutionProvider"


def _last_run(profile: str) -> list[Json]:
    events = json.loads(Path(profile).read_bytes())
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    return [event for event in events if event["ts"] >= start]


def _kernel_times(events: list[Json]) -> Json:
    """Sum the milliseconds and launches by operator."""
    times: dict[str, float] = defaultdict(float)
    launches: dict[str, int] = defaultdict(int)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            times[event["args"]["op_name"]] += event["dur"] / 1000
            launches[event["args"]["op_name"]] += 1
    return {"kernels_ms": times, "launches": launches}


def main() -> None:
    actions = (_describe, _calibrate, _quantize, _compile, _run, _measure)
    serve({action.__name__.lstrip("_"): action for action in actions})


if __name__ == "__main__":
    main()
