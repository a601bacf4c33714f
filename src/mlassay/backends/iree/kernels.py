"""A module's kernels: what is known of them, and the benchmarks that launch each one alone.

Names and launches come from the compiler's statistics, its choices from the IR that it prints, and
the rest from the machine code.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mlassay.kernels import Kernel, MatrixOperation

# As in main$async_dispatch_5_conv_2x640x8x8x320x3x3_f16xf16xf32. D is a dynamic extent.
_NAME = re.compile(
    r"(?:.*?(?:dispatch|_encoding)_\d+_?)?(?P<operation>.*?)"
    r"(?:_(?P<shape>(?:\d+|D)(?:x(?:\d+|D))*))?"
    r"(?:[_x](?P<types>(?:bf|f|[su]?i|complex|index)\d*[A-Z0-9]*(?:x[a-z]\w*?)*))?"
    r"(?:_(?:dispatch_tensor_store|generic|pack|unpack|map_s\w+))*",
    re.DOTALL,
)
_MATRIX_OPERATIONS = {
    MatrixOperation.MATMUL: re.compile(r"matmul|mmt4d|contract|inner_tiled|multi_mma"),
    MatrixOperation.CONVOLUTION: re.compile(r"(?<!depthwise_)conv(_|$)"),
    MatrixOperation.ATTENTION: re.compile(r"attention"),
}

IR_PRINTING = "mlir-print-ir"
"""Is in the name of each flag that makes the compiler print IR."""
_AFTER_SPEC = "iree-codegen-materialize-user-configs"
_AFTER_CHOOSING = "iree-hal-configure-target-executable-variants"
_FUNCTION = re.compile(r'^ *func\.func @"?([^\s"(]+)', re.MULTILINE)
_PIPELINE = re.compile(r"\.translation_info<(?:pipeline = )?(?:#[\w.]+<)?(\w+)")
_WORKGROUP_SIZE = re.compile(r"\.translation_info<.*?\bworkgroup_size = \[([\d, ]+)\]")
_LOWERING_CONFIG = re.compile(r"\.lowering_config<((?:[^<>]|<[^<>]*>)*)>")
_TILES = re.compile(r"\b(?!promote)(\w+) = \[([\d, ]+)\]")
_INTRINSIC = re.compile(r"mma_layout<(?:intrinsic = +)?(\w+)")

_MEMORY_LIMIT = 4 << 30
"""For the buffers of one merged module, which are all allocated as it loads."""
_EXPORT = re.compile(r'hal\.executable\.export public @"?([^\s"]+)')
_BUFFER_SIZE = re.compile(r"hal\.allocator\.allocate.*\{%c(\d+)")
_DEVICE = re.compile(r"^ *util\.global .*= #hal\.device\..*\n", re.MULTILINE)


class ModuleFacts(BaseModel):
    """Kept in the cache, beside the module."""

    dispatch_count: int | None = None
    planned_bytes: int | None = None
    """Of the device's memory, for the results and all that lies between two dispatches."""
    kernels: list[Kernel] = []


def statistics_flags(file: Path) -> list[str]:
    return [
        "--iree-scheduling-dump-statistics-format=csv",
        f"--iree-scheduling-dump-statistics-file={file}",
    ]


def read_statistics(text: str) -> ModuleFacts:
    """The text is CSV tables under comments: the totals, then one for each run of commands."""
    facts, in_initializer = ModuleFacts(), False
    launches: Counter[str] = Counter()
    for above, row in pairwise(filter(None, csv.reader(text.splitlines()))):
        if row[0].startswith(";"):
            in_initializer = "util.initializer" in row[0]
        elif "Dispatches" in above:
            totals = dict(zip(above, map(int, row), strict=True))
            facts.dispatch_count = totals["Dispatches"]
            facts.planned_bytes = totals.get("Transient Size")
        elif row[1:2] == ["dispatch"]:
            launches[row[2].rpartition("::@")[2].strip('"')] += not in_initializer
    facts.kernels = [kernel_named(name, count) for name, count in launches.items()]
    return facts


def exported_kernels(source: Path) -> list[Kernel]:
    """Return those of a dumped benchmark. It launches them itself, so no statistics list them."""
    names = _EXPORT.findall(source.read_text(errors="replace")) if source.suffix == ".mlir" else []
    return [kernel_named(name, launches=1) for name in dict.fromkeys(names)]


def choice_flags(folder: Path, *, has_spec: bool) -> list[str]:
    """IREE's own flag for dumping configurations would put the folder's name into the module."""
    passes = [_AFTER_SPEC, _AFTER_CHOOSING] if has_spec else [_AFTER_CHOOSING]
    return [f"--{IR_PRINTING}-after={','.join(passes)}", f"--{IR_PRINTING}-tree-dir={folder}"]


def with_choices(kernels: list[Kernel], folder: Path) -> list[Kernel]:
    """Add what the IR that `choice_flags` had printed says."""
    choices: dict[str, dict[str, Any]] = {}
    for name, function in _functions_after(_AFTER_CHOOSING, folder):
        choices[name] = _choices_in(function)
    # Until the compiler chooses for itself, only a kernel that the spec matched has a pipeline.
    for name, function in _functions_after(_AFTER_SPEC, folder):
        choices.setdefault(name, {})["tuned"] = bool(_PIPELINE.search(function))
    return [kernel.model_copy(update=choices.get(kernel.name)) for kernel in kernels]


def _functions_after(pass_name: str, folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.rglob(f"*{pass_name}.mlir")):
        _, *parts = _FUNCTION.split(path.read_text(errors="replace"))
        yield from zip(parts[::2], parts[1::2], strict=True)


def _choices_in(function: str) -> dict[str, Any]:
    def numbers(text: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", text)))

    choices: dict[str, Any] = {}
    if pipeline := _PIPELINE.search(function):
        choices["pipeline"] = pipeline[1]
        choices["intrinsics"] = tuple(dict.fromkeys(_INTRINSIC.findall(function)))
    if size := _WORKGROUP_SIZE.search(function):
        choices["workgroup_size"] = numbers(size[1])
    # What is fused into the main operation is tiled at fewer levels.
    if tiles := max(map(_TILES.findall, _LOWERING_CONFIG.findall(function)), key=len, default=None):
        choices["tile_sizes"] = {level: numbers(sizes) for level, sizes in tiles}
    return choices


def with_code_facts(kernels: list[Kernel], module: Path) -> list[Kernel]:
    """Add what the module's AMD code objects say. For any other target there are none."""
    if b"amdhsa.kernels" not in (binary := module.read_bytes()):
        return kernels
    from mlassay.backends.amdgpu import kernel_facts  # pyelftools is slow to import.

    facts = kernel_facts(binary)
    return [kernel.model_copy(update=facts.get(kernel.name)) for kernel in kernels]


def kernel_named(name: str, launches: int = 0) -> Kernel:
    """IREE names a kernel after its main operation, that one's loops and its element types."""
    parts = _NAME.fullmatch(name)
    assert parts is not None  # Every part is optional.
    operation = parts["operation"]
    shape = tuple(None if x == "D" else int(x) for x in re.findall(r"\d+|D", parts["shape"] or ""))
    kinds = (kind for kind, pattern in _MATRIX_OPERATIONS.items() if pattern.search(operation))
    kind = next(kinds, None)
    return Kernel(
        name=name,
        operation=operation,
        shape=shape,
        types=parts["types"] or "",
        matrix_operation=kind,
        flops=_flops(kind, shape) if kind else None,
        launches=launches,
    )


def _flops(kind: MatrixOperation, shape: tuple[int | None, ...]) -> int | None:
    if not shape or None in shape:
        return None
    iterations = math.prod(filter(None, shape))
    if kind is not MatrixOperation.ATTENTION:
        return 2 * iterations
    # Two matmuls, each over all loops but one: the head size of the keys, or that of the values.
    # The name does not say which loops those are, but they are neighbours and usually equal.
    head_sizes = [one for one, other in pairwise(shape) if one and one == other]
    return 4 * iterations // head_sizes[-1] if head_sizes else None


def benchmark_dump_flags(folder: Path) -> list[str]:
    """The benchmarks are written before code is generated, so the compile can stop there."""
    return [
        f"--iree-hal-dump-executable-benchmarks-to={folder}",
        "--compile-to=executable-configurations",
    ]


def merge_benchmarks(folder: Path, kernels: Sequence[Kernel]) -> Iterator[Path]:
    """Join the dumped benchmarks of the kernels that a call launches into a few modules.

    Opening a GPU takes a process far longer than timing a kernel does.
    """
    launched = {kernel.name for kernel in kernels if kernel.launches}
    texts = [path.read_text() for path in sorted(folder.glob("*.mlir"))]
    wanted = [text for text in texts if launched.intersection(_EXPORT.findall(text))]
    for number, group in enumerate(_within_memory_limit(wanted)):
        devices = dict.fromkeys(_DEVICE.findall("".join(group)))
        bodies = [_DEVICE.sub("", _module_body(text)) for text in group]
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


def _module_body(module: str) -> str:
    """Return what lies between the module's first line and its last."""
    return "".join(module.strip().splitlines(keepends=True)[1:-1])
