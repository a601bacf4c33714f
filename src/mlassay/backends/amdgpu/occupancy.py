"""How many waves of a kernel fit on one SIMD of an AMD GPU."""

import math
from dataclasses import dataclass

_KIB = 1024
_SIMDS = 4
"""That share one LDS: those of a compute unit, or on RDNA of a workgroup processor."""
_SCALAR_REGISTERS = 800
"""Of a CDNA SIMD. On RDNA every wave has its own."""


@dataclass(frozen=True)
class _Chip:
    most_waves: int
    vector_registers: int
    """Of each lane of a SIMD, for waves of 64 threads."""
    register_block: int
    """A wave is given vector registers in blocks of this many."""
    lds_bytes: int
    shares_scalar_registers: bool


_CDNA2 = _Chip(8, 512, 8, 64 * _KIB, shares_scalar_registers=True)
_LARGE_RDNA = _Chip(16, 768, 12, 128 * _KIB, shares_scalar_registers=False)
_SMALL_RDNA = _Chip(16, 512, 8, 128 * _KIB, shares_scalar_registers=False)
_CHIPS = {
    "gfx908": _Chip(10, 256, 4, 64 * _KIB, shares_scalar_registers=True),
    "gfx90a": _CDNA2,
    "gfx942": _CDNA2,
    "gfx950": _Chip(8, 512, 8, 160 * _KIB, shares_scalar_registers=True),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"), _LARGE_RDNA),
    **dict.fromkeys(("gfx1102", "gfx1103", "gfx1150"), _SMALL_RDNA),
}


def occupancy(
    chip: str,
    *,
    vector_registers: int,
    scalar_registers: int,
    lds_bytes: int,
    workgroup_size: int,
    wave_size: int,
) -> int | None:
    """Return the waves on the fullest SIMD, or None for a chip whose limits are not known here.

    A workgroup is placed whole, so waves that do not make up another workgroup do not count.
    """
    if (limits := _CHIPS.get(chip)) is None:
        return None
    narrowing = 64 // wave_size  # Half as many lanes leave twice as many registers to each.
    blocks = math.ceil(max(vector_registers, 1) / (limits.register_block * narrowing))
    waves = min(limits.most_waves, limits.vector_registers // limits.register_block // blocks)
    if limits.shares_scalar_registers:
        waves = min(waves, _SCALAR_REGISTERS // max(scalar_registers, 1))
    waves_in_workgroup = math.ceil(workgroup_size / wave_size)
    workgroups = waves * _SIMDS // waves_in_workgroup
    if lds_bytes:
        workgroups = min(workgroups, limits.lds_bytes // lds_bytes)
    return math.ceil(workgroups * waves_in_workgroup / _SIMDS)
