"""Element types by their MLIR names, and how their values lie in a raw buffer."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Shape = tuple[int, ...]

_SIGNED = {2: ml_dtypes.int2, 4: ml_dtypes.int4, 8: "i1", 16: "i2", 32: "i4", 64: "i8"}
_UNSIGNED = {2: ml_dtypes.uint2, 4: ml_dtypes.uint4, 8: "u1", 16: "u2", 32: "u4", 64: "u8"}
_TYPES: dict[str, Any] = {
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "cf64": np.complex64,
    "cf128": np.complex128,
    "i1": np.bool_,
    **{f"i{bits}": dtype for bits, dtype in _SIGNED.items()},
    **{f"ui{bits}": dtype for bits, dtype in _UNSIGNED.items()},
    **{f"si{bits}": dtype for bits, dtype in _SIGNED.items()},
}
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(dtype) for name, dtype in _TYPES.items()}
_NAMES = {dtype: name for name, dtype in reversed(DTYPES.items())}
_PACKED_BITS = {"i2": 2, "ui2": 2, "i4": 4, "ui4": 4, "f4E2M1FN": 4}


def type_name(dtype: np.dtype[Any]) -> str:
    """Return the MLIR name, or numpy's for a type that has none."""
    return _NAMES.get(dtype, dtype.name)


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
    bits = bit_width(tensor.dtype)
    if bits >= 8:
        return tensor.tobytes()
    codes = tensor.ravel().view(np.uint8)[:, None]
    planes = np.unpackbits(codes, axis=1, count=bits, bitorder="little")
    return np.packbits(planes.ravel(), bitorder="little").tobytes()
