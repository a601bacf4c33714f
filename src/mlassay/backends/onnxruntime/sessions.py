"""In the worker: making a session that is what the config asks for, and passing it tensors."""

import ctypes
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

from mlassay.backends.rocm import chosen_rocm
from mlassay.backends.workers.serving import Json, MachineError

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_CPU = "CPUExecutionProvider"
_MIGRAPHX = "MIGraphXExecutionProvider"
_ROCM_LIBRARIES = ("libamdhip64.so.7", "libmigraphx_c.so.3")


def provider_settings(request: Json) -> Json:
    """Return each provider's options. A compile writes the cache entry, and a run reads it."""
    providers = dict(request["session"]["providers"])
    if _MIGRAPHX in providers:
        # The provider's own key covers neither weights nor precision, so no folder can be shared.
        entry = request.get("entry", request["folder"])
        providers[_MIGRAPHX] = providers[_MIGRAPHX] | {"migraphx_model_cache_dir": entry}
    return providers


def create_session(request: Json, profile: Path | None = None) -> Any:
    model = request["model"]
    options, providers = _options(request["session"]), provider_settings(request)
    if _MIGRAPHX in providers:
        _load_chosen_rocm()
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    # Left to itself, ONNX Runtime answers a provider's error by starting over on the CPU.
    session = ort.InferenceSession(
        model, options, list(providers), list(providers.values()), enable_fallback=False
    )
    if dropped := providers.keys() - set(session.get_providers()):
        hint = "; that provider needs ROCm 7 with MIGraphX" if _MIGRAPHX in dropped else ""
        raise MachineError(f"ONNX Runtime could not start {', '.join(sorted(dropped))}{hint}")
    return session


def dump_levels(request: Json, folder: Path) -> None:
    """Save the graph as each level of optimization leaves it on the CPU, as far as that works."""
    for number, (name, level) in enumerate(_LEVELS.items()):
        options = _options(request["session"])
        options.graph_optimization_level = level
        options.optimized_model_filepath = str(folder / f"{number}.{name}.onnx")
        with suppress(Exception):  # The failure is for the session that counts to show.
            ort.InferenceSession(request["model"], options, [_CPU])


def _load_chosen_rocm() -> None:
    """The provider looks for these in /opt/rocm only, but takes those that are loaded already."""
    if rocm := chosen_rocm():
        for name in _ROCM_LIBRARIES:
            if (library := rocm / "lib" / name).exists():
                ctypes.CDLL(str(library))


def _options(settings: Json) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = _LEVELS[settings["graph_optimization"]]
    options.intra_op_num_threads = settings["threads"] or 0
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for key, value in settings["session_entries"].items():
        options.add_session_config_entry(key, value)
    return options


def nodes_by_provider(session: Any) -> dict[str, list[tuple[str, str]]]:
    """Return each node's operator and name. With no provider but the CPU, nothing is in doubt."""
    placed: dict[str, list[tuple[str, str]]] = {}
    if session.get_providers() == [_CPU]:
        return placed
    if not hasattr(session, "get_provider_graph_assignment_info"):
        raise MachineError(f"ONNX Runtime {ort.__version__} is too old to tell where nodes run")
    for part in session.get_provider_graph_assignment_info():
        nodes = placed.setdefault(part.ep_name, [])
        nodes += [(node.op_type, node.name) for node in part.get_nodes()]
    return placed


def read_value(tensor: Json) -> Any:
    """By its bytes, since numpy has no type for several of ONNX's."""
    value = ort.OrtValue.ortvalue_from_shape_and_type(tensor["shape"], tensor["onnx_type"])
    data = Path(tensor["file"]).read_bytes()
    assert len(data) == value.tensor_size_in_bytes()
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def write_value(value: Any, path: Path) -> Json:
    size = value.tensor_size_in_bytes()
    path.write_bytes((ctypes.c_char * size).from_address(value.data_ptr()) if size else b"")
    return {"file": str(path), "shape": value.shape(), "onnx_type": value.element_type()}
