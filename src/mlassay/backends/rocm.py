"""AMD's ROCm: where it is installed, and the few calls into its HIP runtime that workers need.

Workers import this module, so it keeps to the standard library of Python 3.10.
"""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlassay.backends.workers.serving import Json, MachineError

DEFAULT_FOLDER = Path("/opt/rocm")
_SONAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_PROPERTIES_BYTES = 8192  # Several times the size of hipDeviceProp_t.
_NAME_BYTES = 256
_BY_ADDRESS = 4  # hipMemcpyDefault: the direction follows from the two addresses.


def chosen_rocm(environment: Mapping[str, str] = os.environ) -> Path | None:
    """Return the folder that the user has named, if any."""
    named = environment.get("ROCM_PATH")
    return Path(named) if named else None


def rocm_folder(environment: Mapping[str, str] = os.environ) -> Path:
    return chosen_rocm(environment) or DEFAULT_FOLDER


def load_library(folders: Sequence[str], sonames: Sequence[str]) -> ctypes.CDLL:
    """Load the library from the first of the folders that has it, or else by the loader's path."""
    found: list[Path] = []
    for folder in folders:
        found += sorted(Path(folder).glob(f"{sonames[0]}*"))
    problems = []
    for name in found[:1] or sonames:
        try:
            return ctypes.CDLL(str(name))
        except OSError as error:
            problems.append(str(error))
    raise MachineError(problems[0])


class Hip:
    def __init__(self, folders: Sequence[str]) -> None:
        self._library = load_library(folders, _SONAMES)
        self._library.hipGetErrorName.restype = ctypes.c_char_p

    def describe_device(self, index: int) -> Json:
        version, properties = ctypes.c_int(), ctypes.create_string_buffer(_PROPERTIES_BYTES)
        self._call("hipGetDeviceCount", ctypes.byref(ctypes.c_int()))
        self._call("hipGetDevicePropertiesR0600", properties, index)
        self._call("hipRuntimeGetVersion", ctypes.byref(version))
        # The name is the first field. The chip's is found by its form, to spare a copy of the rest.
        chip = re.search(rb"gfx[0-9a-f]+", properties.raw[_NAME_BYTES:])
        return {
            "name": properties.value.decode(errors="replace"),
            "chip": chip[0].decode() if chip else "an unknown chip",
            "driver": f"HIP {version.value // 10**7}.{version.value // 10**5 % 100}",
        }

    def allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        self._call("hipMalloc", ctypes.byref(address), ctypes.c_size_t(max(size, 1)))
        return address.value or 0

    def copy(self, target: int, source: int, size: int) -> None:
        addresses = ctypes.c_void_p(target), ctypes.c_void_p(source)
        self._call("hipMemcpy", *addresses, ctypes.c_size_t(size), _BY_ADDRESS)

    def synchronize(self) -> None:
        self._call("hipDeviceSynchronize")

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} gives {self._library.hipGetErrorName(status).decode()}")


def find_gpu(folders: Sequence[str], index: int = 0) -> Json:
    """Describe the GPU, or under `absent` say why there is none. MIGraphX itself would abort."""
    try:
        return Hip(folders).describe_device(index)
    except (MachineError, RuntimeError) as error:
        return {"absent": str(error)}
