"""Naming the device and the driver that a config's run flags select."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlassay.backends.rocm import chosen_rocm, rocm_folder
from mlassay.machine.facts import cpu_identity
from mlassay.process.running import Command, run_tool

_HIP_LIBRARY = "libamdhip64.so"
_HIP_SEARCH_VARIABLE = "IREE_HIP_DYLIB_PATH"


def device_uri(flags: Sequence[str]) -> str:
    uris = [flag.removeprefix("--device=") for flag in flags if flag.startswith("--device=")]
    return uris[0] if uris else "local-task"


def driver_of(uri: str) -> str:
    return re.split(r"[:?]", uri)[0]


def run_environment(uri: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Add where ROCm has HIP. By itself, IREE only asks the loader for the unversioned name."""
    environment = {**os.environ, **settings}
    if driver_of(uri) != "hip" or environment.get(_HIP_SEARCH_VARIABLE):
        return dict(settings)
    in_rocm = sorted(rocm_folder(environment).glob(f"lib/{_HIP_LIBRARY}*"))
    if not in_rocm:
        return dict(settings)
    places = [f"file:{_HIP_LIBRARY}", f"file:{in_rocm[0]}"]
    if chosen_rocm(environment):  # The user's choice goes before the loader's.
        places.reverse()
    return {**settings, _HIP_SEARCH_VARIABLE: ";".join(places)}


def describe_device(runtime: Path, uri: str, environment: Mapping[str, str]) -> tuple[str, str]:
    driver, _, which = uri.partition("://")
    if driver.startswith("local"):
        return cpu_identity()[0], driver
    dump = run_tool(Command([str(runtime), f"--dump_devices={driver}"], None, environment), 60)
    devices = re.findall(r"^# --device=(\S+)\n#\s+(.+)$", dump.stdout, re.MULTILINE)
    chosen = [
        name
        for index, (address, name) in enumerate(devices)
        if address == uri or str(index) == (which or "0")
    ]
    versions = [
        f"{name} {file.read_text().strip()}"
        for name, file in _version_files(driver, {**os.environ, **environment}).items()
        if file.exists()
    ]
    return chosen[0].strip() if chosen else uri, ", ".join([driver, *versions])


def _version_files(driver: str, environment: Mapping[str, str]) -> dict[str, Path]:
    if driver == "hip":
        rocm = rocm_folder(environment) / ".info/version"
        return {"amdgpu": Path("/sys/module/amdgpu/version"), "ROCm": rocm}
    return {"nvidia": Path("/sys/module/nvidia/version")} if driver == "cuda" else {}
