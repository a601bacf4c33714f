"""Naming the device and the driver that a config's run flags select."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlassay.system.command import Command
from mlassay.system.machine import cpu_identity
from mlassay.system.process import run_tool

_DRIVER_VERSION_FILES = {
    "hip": {"amdgpu": "/sys/module/amdgpu/version", "ROCm": "/opt/rocm/.info/version"},
    "cuda": {"nvidia": "/sys/module/nvidia/version"},
}


def device_uri(flags: Sequence[str]) -> str:
    uris = [flag.removeprefix("--device=") for flag in flags if flag.startswith("--device=")]
    return uris[0] if uris else "local-task"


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
        f"{name} {Path(file).read_text().strip()}"
        for name, file in _DRIVER_VERSION_FILES.get(driver, {}).items()
        if Path(file).exists()
    ]
    return chosen[0].strip() if chosen else uri, ", ".join([driver, *versions])
