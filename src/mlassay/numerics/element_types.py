"""Element types by their MLIR names, and how their values lie in a raw buffer."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Shape = tuple[int, ...]

_WIDTHS = (2, 4, 8, 16, 32, 64)
_NUMPY_NAMES = {
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E4M3FNUZ": "float8_e4m3fnuz",
    "f8E5M2": "float8_e5m2",
    "f8E5M2FNUZ": "float8_e5m2fnuz",
    "f8E8M0FNU": "float8_e8m0fnu",
    "f4E2M1FN": "float4_e2m1fn",
    "cf64": "complex64",
    "cf128": "complex128",
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in _WIDTHS},
    **{f"ui{bits}": f"uint{bits}" for bits in _WIDTHS},
    **{f"si{bits}": f"int{bits}" for bits in _WIDTHS},
}
_MLIR_NAMES = {numpy_name: name for name, numpy_name in reversed(_NUMPY_NAMES.items())}
_PACKED_BITS = {"i2": 2, "ui2": 2, "i4": 4, "ui4": 4, "f4E2M1FN": 4}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """Imports ml_dtypes only for a type that numpy lacks: that takes half a second."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if hasattr(np, numpy_name := _NUMPY_NAMES[name]):
            return np.dtype(numpy_name)
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, numpy_name))
        return dtype

    def __contains__(self, name: object) -> bool:
        return name in _NUMPY_NAMES

    def __iter__(self) -> Iterator[str]:
        return iter(_NUMPY_NAMES)

    def __len__(self) -> int:
        return len(_NUMPY_NAMES)


DTYPES = _Dtypes()


@cache
def type_name(dtype: np.dtype[Any]) -> str:
    """Return the MLIR name, or numpy's for a type that has none."""
    return _MLIR_NAMES.get(dtype.name, dtype.name)


def describe(shape: Shape, dtype: np.dtype[Any]) -> str:
    """Spell a tensor type as in `2x4xf32`."""
    return "x".join([*map(str, shape), type_name(dtype)])


def is_integer(dtype: np.dtype[Any]) -> bool:
    return type_name(dtype).startswith(("i", "ui"))


def bit_width(dtype: np.dtype[Any]) -> int:
    """Return the bits that one element takes in a raw buffer, where `i1` takes a byte."""
    return _PACKED_BITS.get(type_name(dtype), 8 * dtype.itemsize)


def byte_count(shape: Shape, dtype: np.dtype[Any]) -> int:
    return (math.prod(shape) * bit_width(dtype) + 7) // 8


def from_bytes(raw: bytes, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    """Read a raw buffer. Types narrower than a byte are packed, lowest bits first."""
    bits = bit_width(dtype)
    if bits >= 8:
        return np.frombuffer(raw, dtype).reshape(shape)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (np.frombuffer(raw, np.uint8)[:, None] >> shifts) & np.uint8((1 << bits) - 1)
    return codes.ravel()[: math.prod(shape)].view(dtype).reshape(shape)


def to_bytes(tensor: Tensor) -> bytes:
    return bytes(raw_view(tensor))


def raw_view(tensor: Tensor) -> memoryview:
    """Return the raw buffer, with no copy if the tensor already lies that way."""
    codes = tensor.ravel().view(np.uint8)
    if (bits := bit_width(tensor.dtype)) < 8:
        planes = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
        codes = np.packbits(planes.ravel(), bitorder="little")
    return codes.data
