"""Tables of a program's kernels, and of what changed between two programs."""

from collections import Counter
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


def _extents(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _tiles(kernel: Kernel) -> str:
    return ", ".join(f"{level} {_extents(x)}" for level, x in (kernel.tile_sizes or {}).items())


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
_CHOICES: dict[str, Callable[[Kernel], str]] = {
    "Tuned": lambda kernel: {True: "yes", False: "no", None: ""}[kernel.tuned],
    "Pipeline": lambda kernel: kernel.pipeline or "",
    "Tiles": _tiles,
    "Workgroup": lambda kernel: _extents(kernel.workgroup_size or ()),
    "Intrinsic": lambda kernel: ", ".join(kernel.intrinsics or ()),
    "Hash": lambda kernel: (kernel.code_hash or "")[:8],
}
_CHANGE_WORDS = ("added", "removed", "changed", "unchanged")
_UNKNOWN = "with no hash to compare"


def overview(kernels: Sequence[Kernel]) -> str:
    launches = sum(kernel.launches for kernel in kernels)
    parts = [wording.counted(len(kernels), "kernel"), f"{launches:,} launched per call"]
    if any(kernel.vector_spills is not None for kernel in kernels):
        parts.append(f"{sum(bool(kernel.vector_spills) for kernel in kernels):,} spilling")
    if any(kernel.lacks_matrix_cores is not None for kernel in kernels):
        lacking = sum(bool(kernel.lacks_matrix_cores) for kernel in kernels)
        parts.append(f"{lacking:,} without matrix cores")
    if any(kernel.tuned is not None for kernel in kernels):
        parts.append(f"{sum(bool(kernel.tuned) for kernel in kernels):,} set by the tuning spec")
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


def choices_table(pairs: Sequence[KernelPair]) -> Table:
    """Show how each kernel was generated, with "old -> new" where that differs."""
    rows = []
    for pair in sorted(pairs, key=_place):
        cells = [" -> ".join(_values(pair, cell)) for cell in _CHOICES.values()]
        if any(cells):
            rows.append([pair.kernel.name, *cells])
    return Table(["Kernel", *_CHOICES], rows).without_empty_columns()


def change_word(pair: KernelPair) -> str:
    if pair.old is None:
        return "added"
    if pair.new is None:
        return "removed"
    if pair.changed:
        return "changed"
    return "unchanged" if pair.unchanged else _UNKNOWN


def change_counts(pairs: Sequence[KernelPair], *, same_binary: bool = False) -> str:
    counts = Counter({"unchanged": len(pairs)} if same_binary else map(change_word, pairs))
    words = [*_CHANGE_WORDS, _UNKNOWN] if counts[_UNKNOWN] else _CHANGE_WORDS
    return ", ".join(f"{counts[word]:,} {word}" for word in words)


def changed_pairs(pairs: Sequence[KernelPair]) -> list[KernelPair]:
    return sorted((pair for pair in pairs if pair.changed), key=_place)


def _place(pair: KernelPair) -> tuple[bool, tuple[int, bool, int]]:
    return pair.new is None, concern(pair.kernel)


def changes_table(pairs: Sequence[KernelPair]) -> Table:
    """Show each fact that differs as "old -> new". Removed kernels come last."""
    rows = []
    for pair in changed_pairs(pairs):
        cells = [" -> ".join(_values(pair, cell)) for cell in _COLUMNS.values()]
        rows.append([change_word(pair), pair.kernel.name, *cells])
    header = ["Change", "Kernel", *_COLUMNS]
    return Table(header, rows, range(2, len(header))).without_empty_columns()


def changed_facts(pair: KernelPair) -> list[str]:
    """Describe each fact that differs between the two sides, as in "Spills 0 → 12"."""
    facts = []
    for title, cell in (_COLUMNS | _CHOICES).items():
        values = _values(pair, cell)
        if len(values) > 1 and not (title in _CHOICES and "-" in values):
            facts.append(f"{title} {' → '.join(values)}")
    return facts


def _values(pair: KernelPair, cell: Callable[[Kernel], str]) -> list[str]:
    """Return a fact's distinct values, the old one first. A side that lacks the fact has "-"."""
    values = dict.fromkeys(cell(kernel) for kernel in (pair.old, pair.new) if kernel)
    if not any(values):
        return []
    return [value or "-" for value in values]
