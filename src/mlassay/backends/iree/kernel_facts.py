"""A module's kernels: their names and launches from the compiler's statistics, then their code."""

import csv
import math
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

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


class ModuleFacts(BaseModel):
    """Kept in the cache, beside the module."""

    dispatch_count: int | None = None
    kernels: list[Kernel] = []


def statistics_flags(file: Path) -> list[str]:
    return [
        "--iree-scheduling-dump-statistics-format=csv",
        f"--iree-scheduling-dump-statistics-file={file}",
    ]


def read_statistics(text: str) -> ModuleFacts:
    """The text is CSV tables under comments: the totals, then one for each run of commands."""
    dispatch_count, in_initializer = None, False
    launches: Counter[str] = Counter()
    for above, row in pairwise(filter(None, csv.reader(text.splitlines()))):
        if row[0].startswith(";"):
            in_initializer = "util.initializer" in row[0]
        elif "Dispatches" in above:
            dispatch_count = int(row[above.index("Dispatches")])
        elif row[1:2] == ["dispatch"]:
            launches[row[2].rpartition("::@")[2].strip('"')] += not in_initializer
    kernels = [kernel_named(name, count) for name, count in launches.items()]
    return ModuleFacts(dispatch_count=dispatch_count, kernels=kernels)


def with_code_facts(kernels: list[Kernel], module: Path) -> list[Kernel]:
    """Add what the module's AMD code objects say. For any other target there are none."""
    if b"amdhsa.kernels" not in (binary := module.read_bytes()):
        return kernels
    from mlassay.backends.amdgpu.code_objects import kernel_facts  # pyelftools is slow to import.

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
