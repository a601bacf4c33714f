"""What the harness and a resident IREE runtime send each other."""

from typing import NamedTuple

ELEMENT_TYPES = {
    "i1": "BOOL_8",
    **{f"i{bits}": f"INT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"si{bits}": f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"UINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    "bf16": "BFLOAT_16",
    "f8E4M3FN": "FLOAT_8_E4M3_FN",
    "f8E4M3FNUZ": "FLOAT_8_E4M3_FNUZ",
    "f8E5M2": "FLOAT_8_E5M2",
    "f8E5M2FNUZ": "FLOAT_8_E5M2_FNUZ",
}
"""The types that a resident takes and gives: MLIR's name, and the bindings'."""
# A pool of stream-ordered memory would hand out buffers past the allocator that poisons them.
NO_POOLS = {"cuda": ["--cuda_async_allocations=false"], "hip": ["--hip_async_allocations=false"]}


class Buffer(NamedTuple):
    """A tensor in a raw file. A socket would copy it several times, while the device waits."""

    element_type: str
    shape: tuple[int, ...]
    file: str


class Call(NamedTuple):
    modules: list[str]
    function: str | None
    inputs: list[Buffer]
    folder: str
    """Where its results go."""
    twice: bool = False
    """Call it twice with the driver's own allocator, and return the second call's results."""
