"""Tables of a program's kernels, of what changed between two programs, and of kernel times."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from mlassay.bench.results import Benchmark
from mlassay.kernels import Kernel, KernelPair
from mlassay.text import wording
from mlassay.text.markdown import Table


def _count(value: int | None) -> str:
    return "" if value is None else f"{value:,}"


def _matrix_instructions(kernel: Kernel) -> str:
    if kernel.lacks_matrix_cores:
        return "NONE"
    counts = kernel.matrix_instructions or {}
    return ", ".join(f"{count:,} {input_type}" for input_type, count in counts.items())


_COLUMNS: dict[str, Callable[[Kernel], str]] = {
    "Launches": lambda kernel: _count(kernel.launches),
    "Spills": lambda kernel: _count(kernel.vector_spills),
    "Matrix instructions": _matrix_instructions,
    "VGPRs": lambda kernel: _count(kernel.vector_registers),
    "SGPRs": lambda kernel: _count(kernel.scalar_registers),
    "Scratch": lambda kernel: _count(kernel.scratch_bytes),
    "LDS": lambda kernel: _count(kernel.lds_bytes),
    "Occupancy": lambda kernel: _count(kernel.occupancy),
    "Code": lambda kernel: _count(kernel.code_bytes),
}


def overview(kernels: Sequence[Kernel]) -> str:
    launches = sum(kernel.launches for kernel in kernels)
    parts = [wording.counted(len(kernels), "kernel"), f"{launches:,} launched per call"]
    if any(kernel.vector_spills is not None for kernel in kernels):
        parts.append(f"{sum(bool(kernel.vector_spills) for kernel in kernels):,} spilling")
    if any(kernel.lacks_matrix_cores is not None for kernel in kernels):
        lacking = sum(bool(kernel.lacks_matrix_cores) for kernel in kernels)
        parts.append(f"{lacking:,} without matrix cores")
    return ", ".join(parts)


def concern(kernel: Kernel) -> tuple[int, bool, int]:
    """A key that sorts those that spill first, then those without matrix cores, then by work."""
    work = (kernel.flops or 0) * kernel.launches
    return -(kernel.vector_spills or 0), not kernel.lacks_matrix_cores, -work


def kernel_table(kernels: Sequence[Kernel]) -> Table:
    columns = _columns_of(kernels)
    rows = [[k.name, *(cell(k) for cell in columns.values())] for k in sorted(kernels, key=concern)]
    return Table(["Kernel", *columns], rows, range(1, len(columns) + 1))


def change_word(pair: KernelPair) -> str:
    if pair.old is None:
        return "added"
    if pair.new is None:
        return "removed"
    return "changed" if pair.changed else "unchanged"


def changes_table(pairs: Sequence[KernelPair]) -> Table:
    """Show each fact that differs as "old -> new"."""
    changed = sorted(
        (pair for pair in pairs if pair.changed), key=lambda p: (not p.new, concern(p.kernel))
    )
    columns = _columns_of([kernel for p in changed for kernel in (p.old, p.new) if kernel])

    def cell(pair: KernelPair, column: Callable[[Kernel], str]) -> str:
        texts = dict.fromkeys(column(kernel) for kernel in (pair.old, pair.new) if kernel)
        return " -> ".join(text or "-" for text in texts) if any(texts) else ""

    rows = [
        [change_word(pair), pair.kernel.name, *map(partial(cell, pair), columns.values())]
        for pair in changed
    ]
    return Table(["Change", "Kernel", *columns], rows, range(2, len(columns) + 2))


def times_table(benchmark: Benchmark, limit: int | None = None) -> Table:
    """The slowest first. A share is of the model's measured time."""
    assert benchmark.latency is not None
    model_ms, kernels = benchmark.latency.median_ms, {k.name: k for k in benchmark.record.kernels}
    rows = []
    for name, ms in sorted(benchmark.kernels_ms.items(), key=lambda kernel: -kernel[1])[:limit]:
        rows.append([name, wording.ms_text(ms), f"{ms / model_ms:.1%}"])
        if kernels:
            rows[-1] += _rate_cells(kernels.get(name), ms)
    header = ["Slowest kernels", "Time", "Share", *(["Launches", "TFLOP/s"] if kernels else [])]
    return Table(header, rows, range(1, len(header)))


def times_overview(benchmark: Benchmark) -> str:
    assert benchmark.latency is not None
    total, measured = sum(benchmark.kernels_ms.values()), benchmark.latency.median_ms
    return (
        f"The times of {wording.counted(len(benchmark.kernels_ms), 'kernel')} add up to "
        f"{wording.ms_text(total)}, which is {total / measured:.0%} of the measured "
        f"{wording.ms_text(measured)}."
    )


def _rate_cells(kernel: Kernel | None, ms: float) -> list[str]:
    if kernel is None:
        return ["", ""]
    flops = (kernel.flops or 0) * kernel.launches
    return [_count(kernel.launches), wording.number_text(flops / ms / 1e9) if flops and ms else ""]


def _columns_of(kernels: Iterable[Kernel]) -> Mapping[str, Callable[[Kernel], str]]:
    """Leave out the facts that the target does not give."""
    kernels = list(kernels)
    return {title: cell for title, cell in _COLUMNS.items() if any(map(cell, kernels))}
