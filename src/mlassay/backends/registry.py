"""The one place that knows which class implements which back end."""

from importlib import import_module

from mlassay.backends.protocol import Backend, Toolchains
from mlassay.spec.config import Config
from mlassay.system.errors import UnfitError

_CLASSES = {
    "iree": "IreeBackend",
    "migraphx": "MigraphxBackend",
    "onnxruntime": "OnnxRuntimeBackend",
}
_COMPILE_WITHOUT_DEVICE = ("iree",)


def create_backend(config: Config, toolchains: Toolchains) -> Backend:
    name = config.settings.backend
    if (toolchains.bundle or toolchains.write_bundle) and name not in _COMPILE_WITHOUT_DEVICE:
        raise UnfitError(f"{config.path}: {name} compiles where it runs, so it has no bundles")
    module = import_module(f"mlassay.backends.{name}.backend")
    backend: Backend = getattr(module, _CLASSES[name])(config, toolchains)
    return backend
