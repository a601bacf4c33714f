"""In the worker: choosing between `import migraphx` and the C library, and saying what loaded."""

import re
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from mlassay.backends.migraphx.c_binding import CBinding
from mlassay.backends.rocm import find_gpu
from mlassay.backends.workers.serving import Json, Log, MachineError

_LIBRARY = re.compile(r"/\S*/libmigraphx[^/\s]*")
_SONAME_VERSION = re.compile(r"libmigraphx\.so\.(\d+)(\d{3})(\d{3})")
_DRIVER_PLACES = ("bin/migraphx-driver", "usr/bin/migraphx-driver", "bin/driver")


def load_binding(request: Json) -> Any:
    """Return the module, or the C binding, which offers the same calls."""
    problems = []
    if request["binding"] != "c":
        try:
            return _import_module(request["libraries"], request["pinned"])
        except ImportError as error:
            problems.append(f"the Python module: {error}")
    if request["binding"] != "python":
        try:
            return CBinding(request["libraries"])
        except MachineError as error:
            problems.append(f"the C library: {error}")
    raise MachineError("; ".join(problems))


def describe(request: Json, _log: Log) -> Json:
    try:
        migraphx = load_binding(request)
    except MachineError as error:
        return {"absent": str(error)}
    gpu = find_gpu(request["libraries"]) if request["target"] == "gpu" else {}
    if "absent" not in gpu:
        migraphx.get_target(request["target"])  # Loads the target's own library.
    loaded = sorted(set(map(Path, _LIBRARY.findall(Path("/proc/self/maps").read_text()))))
    # The C library has no call for its version.
    soname = _SONAME_VERSION.search(" ".join(map(str, loaded)))
    drivers = [str(Path(request["root"], place)) for place in _DRIVER_PLACES]
    return {
        "binding": "libmigraphx_c" if isinstance(migraphx, CBinding) else "import migraphx",
        "version": ".".join(str(int(part)) for part in soname.groups()) if soname else None,
        "libraries": [(path.name, path.stat().st_size, path.stat().st_mtime) for path in loaded],
        "driver": next(filter(None, map(shutil.which, [*drivers, "migraphx-driver"])), None),
        "gpu": gpu,
    }


def _import_module(folders: list[str], pinned: bool) -> Any:
    # ROCm keeps the module among its libraries. A build under test must not give way to another.
    spec = PathFinder.find_spec("migraphx", folders)
    if pinned and not (spec and spec.origin):  # Debian has a mere folder of this name.
        raise ImportError("this install has none for this Python")
    sys.path[:] = [*folders, *sys.path] if pinned else [*sys.path, *folders]
    import migraphx

    # PyPI has an empty package of this name.
    if not hasattr(migraphx, "parse_onnx"):
        raise ImportError(f"what is found as migraphx is not it: {migraphx}")
    return migraphx
