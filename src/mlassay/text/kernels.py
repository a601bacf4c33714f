"""Tables of a program's kernels, and of what changed between two programs."""

from collections.abc import Callable, Sequence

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
    rows = []
    for kernel in sorted(kernels, key=concern):
        rows.append([kernel.name, *(cell(kernel) for cell in _COLUMNS.values())])
    return Table(["Kernel", *_COLUMNS], rows, range(1, len(_COLUMNS) + 1)).without_empty_columns()


def change_word(pair: KernelPair) -> str:
    if pair.old is None:
        return "added"
    if pair.new is None:
        return "removed"
    return "changed" if pair.changed else "unchanged"


def changes_table(pairs: Sequence[KernelPair]) -> Table:
    """Show each fact that differs as "old -> new". Removed kernels come last."""
    changed = [pair for pair in pairs if pair.changed]
    changed.sort(key=lambda pair: (pair.new is None, concern(pair.kernel)))
    rows = []
    for pair in changed:
        cells = [" -> ".join(_values(pair, cell)) for cell in _COLUMNS.values()]
        rows.append([change_word(pair), pair.kernel.name, *cells])
    header = ["Change", "Kernel", *_COLUMNS]
    return Table(header, rows, range(2, len(header))).without_empty_columns()


def changed_facts(pair: KernelPair) -> list[str]:
    """Describe each fact that differs between the two sides, as in "Spills 0 → 12"."""
    facts = []
    for title, cell in _COLUMNS.items():
        if len(values := _values(pair, cell)) > 1:
            facts.append(f"{title} {' → '.join(values)}")
    return facts


def _values(pair: KernelPair, cell: Callable[[Kernel], str]) -> list[str]:
    """Return a fact's distinct values, the old one first. A side that lacks the fact has "-"."""
    values = dict.fromkeys(cell(kernel) for kernel in (pair.old, pair.new) if kernel)
    if not any(values):
        return []
    return [value or "-" for value in values]
