"""The one place that knows which class implements which back end."""

from importlib import import_module

from mlassay.backends.protocol import Backend, Toolchains
from mlassay.spec.config import Config

_CLASSES = {
    "iree": "IreeBackend",
    "migraphx": "MigraphxBackend",
    "onnxruntime": "OnnxRuntimeBackend",
}


def create_backend(config: Config, toolchains: Toolchains) -> Backend:
    name = config.settings.backend
    module = import_module(f"mlassay.backends.{name}.backend")
    backend: Backend = getattr(module, _CLASSES[name])(config, toolchains)
    return backend
