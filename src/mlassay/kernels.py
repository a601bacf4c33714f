"""What is known of a compiled kernel, and matching the kernels of two programs."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer


class MatrixOperation(StrEnum):
    """The operations that belong on a GPU's matrix cores."""

    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"


class Kernel(BaseModel):
    """One kernel of a program. A fact that the target does not give is None."""

    name: str
    """Unique in its program. It holds a number that shifts from compile to compile."""
    operation: str = ""
    """The compiler's word for its main operation, such as `conv` or `elementwise`."""
    shape: tuple[int | None, ...] = ()
    """The extents of that operation's loops. None is a dynamic one."""
    types: str = ""
    matrix_operation: MatrixOperation | None = None
    flops: int | None = None
    """Of one launch of a matrix operation, without what is fused into it."""
    launches: int = 0
    """In one call. A loop's body counts once, and what runs only at loading not at all."""

    vector_registers: int | None = None
    """Of each thread, with the accumulation registers."""
    scalar_registers: int | None = None
    vector_spills: int | None = None
    """Vector registers that were spilled."""
    scalar_spills: int | None = None
    scratch_bytes: int | None = None
    """Of each thread."""
    lds_bytes: int | None = None
    """Of each workgroup."""
    occupancy: int | None = None
    """The waves that fit on one SIMD, given the registers and the LDS."""
    code_bytes: int | None = None
    matrix_instructions: dict[str, int] | None = None
    """How many the code holds, by the type of their inputs, such as `f16` or `i8`."""
    code_hash: str | None = None
    """Of its machine code and of how that is launched, but not of its name or place."""

    pipeline: str | None = None
    """This and the rest are the compiler's choices, from which it generated the code."""
    tile_sizes: dict[str, tuple[int, ...]] | None = None
    """Of the main operation, by level, such as `workgroup` or `reduction`."""
    workgroup_size: tuple[int, ...] | None = None
    intrinsics: tuple[str, ...] | None = None
    tuned: bool | None = None
    """Whether a tuning spec made those choices. None if there was no spec."""

    @model_serializer(mode="wrap")
    def _without_unknowns(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: fact for name, fact in serialize(self).items() if fact is not None}

    @property
    def lacks_matrix_cores(self) -> bool | None:
        """Whether it is a matrix operation without matrix instructions. None if unknown."""
        if self.matrix_instructions is None:
            return None
        return self.matrix_operation is not None and not self.matrix_instructions

    @property
    def facts(self) -> dict[str, Any]:
        """All but the name."""
        return {field: fact for field, fact in vars(self).items() if field != "name"}


@dataclass(frozen=True)
class KernelPair:
    """One computation in two programs. It was added if `old` is None, and removed if `new` is."""

    old: Kernel | None
    new: Kernel | None

    @property
    def kernel(self) -> Kernel:
        """The new kernel, or the old one if it was removed."""
        kernel = self.new or self.old
        assert kernel is not None
        return kernel

    @property
    def changed(self) -> bool:
        """Whether they are known to differ. A fact that only one side has does not tell."""
        if self.old is None or self.new is None:
            return True
        old, new = self.old.facts, self.new.facts
        known = [fact for fact in old if old[fact] is not None and new[fact] is not None]
        if "code_hash" in known:  # Releases rename operations: matmul became matmul_like.
            known.remove("operation")
        return any(old[fact] != new[fact] for fact in known)

    @property
    def unchanged(self) -> bool:
        """Whether they are known to be the same code, which takes a hash of each."""
        hashed = self.old and self.old.code_hash and self.new and self.new.code_hash
        return bool(hashed) and not self.changed


def match_kernels(old: Sequence[Kernel], new: Sequence[Kernel]) -> list[KernelPair]:
    """Pair the kernels of two programs by what they compute. Each is in exactly one pair.

    The strictest criterion goes first, and each later one pairs what is left. Kernels that are
    equally alike, such as one matmul with two different epilogues, pair in program order.
    """
    criteria: list[Callable[[Kernel], Hashable]] = [
        lambda kernel: repr(kernel.facts),
        # Kernels that an earlier release stored have neither a hash nor choices.
        lambda kernel: (_computation(kernel), _resources(kernel), kernel.launches),
        # Of two equal kernels, one that already spilled must not seem to have begun spilling.
        lambda kernel: (_computation(kernel), _defects(kernel), kernel.launches),
        lambda kernel: (_computation(kernel), _defects(kernel)),
        _computation,
        lambda kernel: (_work(kernel), _defects(kernel), kernel.launches),
        lambda kernel: (_work(kernel), _defects(kernel)),
        _work,
    ]
    unpaired = dict(enumerate(old))
    partners: dict[int, Kernel] = {}
    for criterion in criteria:
        waiting = defaultdict(list)
        for index, kernel in unpaired.items():
            waiting[criterion(kernel)].append(index)
        for index, kernel in enumerate(new):
            if index not in partners and (alike := waiting[criterion(kernel)]):
                partners[index] = unpaired.pop(alike.pop(0))
    pairs = [KernelPair(partners.get(index), kernel) for index, kernel in enumerate(new)]
    return pairs + [KernelPair(kernel, None) for kernel in unpaired.values()]


def _computation(kernel: Kernel) -> Hashable:
    return kernel.operation, kernel.shape, kernel.types


def _resources(kernel: Kernel) -> Hashable:
    return _defects(kernel), kernel.vector_registers, kernel.lds_bytes, kernel.code_bytes


def _defects(kernel: Kernel) -> Hashable:
    return bool(kernel.vector_spills), kernel.lacks_matrix_cores


def _work(kernel: Kernel) -> Hashable:
    """What stays the same when a compiler reorders or merges an operation's loops."""
    iterations = math.prod(extent or 1 for extent in kernel.shape)
    return kernel.matrix_operation or kernel.operation, iterations, kernel.types
