"""Telling whether the machine is still fit, before a tool is blamed for its failure.

Tools report a lack of room in too many ways for patterns, and some not at all.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from mlassay.storage.files import MIB

_LEAST_DISK = 16 * MIB
_LEAST_MEMORY = 64 * MIB
_MEMORY_EVENTS = Path("/sys/fs/cgroup/memory.events")


def machine_trouble(folders: Iterable[Path], environment: Mapping[str, str]) -> str | None:
    """Say what is wrong with the memory, the folders, or the temporary folder of a tool."""
    # In LLVM's order. Python would pass over a folder that is missing, but the tools do not.
    settings = {**os.environ, **environment}
    named = (settings.get(name) for name in ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))
    temporary = Path(next(filter(None, named), "/tmp"))
    for folder in (temporary, *folders):
        try:
            tempfile.TemporaryFile(dir=folder).close()
            disk = shutil.disk_usage(folder)
        except OSError as error:
            return f"cannot write to {folder}: {error.strerror}"
        if disk.total and disk.free < _LEAST_DISK:  # Some network file systems report no size.
            return f"the disk of {folder} is full, with {disk.free // 1024:,} KiB left"
    if (available := psutil.virtual_memory().available) < _LEAST_MEMORY:
        return f"the machine is out of memory, with {available // MIB} MiB left"
    return None


def kills_for_memory() -> int:
    """Count the processes that the kernel has killed at this container's memory limit."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", _MEMORY_EVENTS.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
