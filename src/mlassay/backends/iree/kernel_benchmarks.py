"""IREE's executable benchmarks: for each kernel, a module that launches it alone."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlassay.kernels import Kernel

_MEMORY_LIMIT = 4 << 30
"""For the buffers of one merged module, which are all allocated as it loads."""
_EXPORT = re.compile(r'hal\.executable\.export public @"?([^\s"]+)')
_BUFFER_SIZE = re.compile(r"hal\.allocator\.allocate.*\{%c(\d+)")
_DEVICE = re.compile(r"^ *util\.global .*= #hal\.device\..*\n", re.MULTILINE)


def dump_flags(folder: Path) -> list[str]:
    """The benchmarks are written before code is generated, so the compile can stop there."""
    return [
        f"--iree-hal-dump-executable-benchmarks-to={folder}",
        "--compile-to=executable-configurations",
    ]


def merge(folder: Path, kernels: Sequence[Kernel]) -> Iterator[Path]:
    """Join the dumped benchmarks of the kernels that a call launches into a few modules.

    Opening a GPU takes a process far longer than timing a kernel does.
    """
    launched = {kernel.name for kernel in kernels if kernel.launches}
    texts = [path.read_text() for path in sorted(folder.glob("*.mlir"))]
    wanted = [text for text in texts if launched.intersection(_EXPORT.findall(text))]
    for number, group in enumerate(_within_memory_limit(wanted)):
        devices = dict.fromkeys(device for text in group for device in _DEVICE.findall(text))
        bodies = [_DEVICE.sub("", _body(text)) for text in group]
        path = folder / f"kernels_{number}.mlir"
        path.write_text("".join(["module {\n", *devices, *bodies, "}\n"]))
        yield path


def kernel_of(function: str, names: Iterable[str]) -> str | None:
    """A benchmark's function is named after its executable, its kernel and its workload."""
    return max((name for name in names if name in function), key=len, default=None)


def _within_memory_limit(texts: Iterable[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for text in texts:
        needed = sum(map(int, _BUFFER_SIZE.findall(text)))
        if not groups or needed > room:
            groups.append([])
            room = _MEMORY_LIMIT
        groups[-1].append(text)
        room -= needed
    return groups


def _body(module: str) -> str:
    """Return what lies between the module's first line and its last."""
    return "".join(module.strip().splitlines(keepends=True)[1:-1])
