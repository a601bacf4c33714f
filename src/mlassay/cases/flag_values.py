"""The value syntax of `iree-run-module`'s --input and --expected_output."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlassay.config.reading import did_you_mean
from mlassay.numerics.element_types import (
    DTYPES,
    Shape,
    Tensor,
    bit_width,
    describe,
    from_bytes,
    is_integer,
    type_name,
)
from mlassay.numerics.tensor_files import read_npy, read_raw, refuse_unread_bytes

NO_VALUE = ("(ignored)", "(null)")
_TENSOR_TYPE = re.compile(r"((?:\d+x)*)(.*)", re.DOTALL)
_ELEMENT_LIMIT = 1 << 33


@dataclass(frozen=True)
class Value:
    tensors: tuple[Tensor | None, ...]
    """Usually one; `*file.npy` gives all that the file holds, and `(ignored)` gives None."""
    text: str | None
    """For the tool, with files by their full paths; None if it would misread the text."""
    bare: bool = False
    """A number with no type, which takes the type of the function's scalar."""
    signless: bool = False


class ValueReader:
    """Reads one list of values. `+file` goes on where the last read of that file stopped."""

    def __init__(self, locate: Callable[[str], Path], *, for_tool: bool = False) -> None:
        """Of a raw file that only the tool will use, nothing but the size matters."""
        self._locate, self._for_tool = locate, for_tool
        self.offsets: dict[Path, int] = {}
        self.bytes_read: dict[Path, int] = {}
        """Of each file that must be used up: any raw one, and an .npy of references."""

    def read(self, text: str) -> Value:
        """Raises ValueError for bad syntax, to which the caller adds the file and line."""
        text = text.strip()
        if text in NO_VALUE:
            return Value((None,), text)
        if not text:
            raise ValueError("no value is given")
        if text[0] in "@+*" and not _is_number(text):
            return self._read_npy(text[0], text[1:])
        if _is_number(text):
            return Value((np.array(_bare_number(text)),), text, bare=True)
        prefix = "&" if text[0] == "&" else ""
        type_text, _, contents = (part.strip() for part in text.removeprefix("&").partition("="))
        is_file = contents[:1] in ("@", "+") and not _is_number(re.split(r"[\s,]", contents)[0])
        undecoded = is_file and self._for_tool
        shape, dtype, signless = _parse_type(_as_bits(type_text) if undecoded else type_text)
        if is_file:
            tensor, path = self._read_raw(contents[0], contents[1:], shape, dtype)
            return Value((tensor,), f"{prefix}{type_text}={contents[0]}{path}", signless=signless)
        tensor = _parse_elements(contents, shape, dtype, may_overflow=self._for_tool)
        # The tool would stop at a no-break space, and take a leading plus for a file.
        contents = " ".join(contents.split()).removeprefix("+")
        # The tool reads these types only as hexadecimal bytes, so it gets them in a file.
        if contents and (bit_width(dtype) < 8 or dtype.kind in "bc"):
            return Value((tensor,), None, signless=signless)
        return Value((tensor,), f"{prefix}{type_text}={contents}", signless=signless)

    def _read_npy(self, mode: str, name: str) -> Value:
        if not name.endswith(".npy"):
            raise ValueError(f"a raw file needs its shape and type, as in 2x4xf32={mode}{name}")
        path = self._locate(name)
        with path.open("rb") as file:
            file.seek(0 if mode == "@" else self.offsets.get(path, 0))
            tensors = [read_npy(file, path)]
            while mode == "*" and file.tell() < path.stat().st_size:
                tensors.append(read_npy(file, path))
            self.offsets[path] = file.tell()
        if not self._for_tool:
            self._note_read(path)
        # The tool cannot read the bf16 that numpy saved, so it gets those values in a raw file.
        is_extension_type = len(tensors) == 1 and tensors[0].dtype.isbuiltin == 2
        return Value(tuple(tensors), None if is_extension_type else f"{mode}{path}", signless=True)

    def _read_raw(
        self, mode: str, name: str, shape: Shape, dtype: np.dtype[Any]
    ) -> tuple[Tensor, Path]:
        path = self._locate(name)
        with path.open("rb") as file:
            file.seek(0 if mode == "@" else self.offsets.get(path, 0))
            tensor = read_raw(file, path, shape, dtype)
            self.offsets[path] = file.tell()
        self._note_read(path)
        return tensor, path

    def _note_read(self, path: Path) -> None:
        self.bytes_read[path] = max(self.offsets[path], self.bytes_read.get(path, 0))


def refuse_unread_files(*readers: ValueReader) -> None:
    """Refuse a file that holds more than these readers took from it."""
    for path in set().union(*(reader.bytes_read for reader in readers)):
        ends = [max(r.bytes_read.get(path, 0), r.offsets.get(path, 0)) for r in readers]
        refuse_unread_bytes(path, max(ends))


def parse_float(text: str) -> float:
    """Read a number as C does, where `0.8f` and `0x10` are numbers too."""
    if re.fullmatch(r"[-+]?0[xX][0-9a-fA-F.]+([pP][-+]?\d+)?", text):
        return float.fromhex(text)
    with suppress(ValueError):
        if text.isascii() and "_" not in text:
            return float(re.sub(r"(?<=[\d.])[fF]$", "", text))
    raise ValueError(f"'{text}' is not a number")


def _parse_integer(text: str) -> int:
    if re.fullmatch(r"[-+]?0[0-7]+", text):
        return int(text, 8)
    if re.fullmatch(r"[-+]?(0[xX][0-9a-fA-F]+|0|[1-9][0-9]*)", text):
        return int(text, 0)
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)\.0*", text):
        return int(text.partition(".")[0])
    raise ValueError(f"'{text}' is not an integer")


def _is_number(text: str) -> bool:
    try:
        # `0xf32` is an empty tensor, though it is also a hexadecimal number.
        return parse_float(text) is not None and text.removeprefix("0x") not in DTYPES
    except ValueError:
        return False


def _bare_number(text: str) -> int | float:
    with suppress(ValueError):
        if "." not in text and abs(number := _parse_integer(text)) < 1 << 63:
            return number
    return parse_float(text)


def _as_bits(type_text: str) -> str:
    """Read bf16 and f8 as integers, to avoid the slow import of the types that numpy lacks."""
    shape, x, name = type_text.rpartition("x")
    if name in DTYPES and (narrow := re.match(r"bf(16)|f(8)E", name)):
        return f"{shape}{x}ui{narrow[1] or narrow[2]}"
    return type_text


def _parse_type(text: str) -> tuple[Shape, np.dtype[Any], bool]:
    match = _TENSOR_TYPE.fullmatch(text)
    assert match is not None  # Both groups can be empty.
    shape, name = tuple(map(int, match[1].split("x")[:-1])), match[2]
    if opaque := re.fullmatch(r"\*(8|16|32|64)", name):
        name = f"i{opaque[1]}"
    if name not in DTYPES:
        raise ValueError(f"unknown element type '{name}' in '{text}'{did_you_mean(name, DTYPES)}")
    if math.prod(shape) > _ELEMENT_LIMIT:
        raise ValueError(f"'{text}' has more than the limit of 2^33 elements")
    return shape, DTYPES[name], name.startswith("i")


def _parse_elements(text: str, shape: Shape, dtype: np.dtype[Any], *, may_overflow: bool) -> Tensor:
    """An input may overflow, as a mask of -1e9 does in f16. A reference would lose its value."""
    words = re.findall(r"[^\s,\[\]]+", text)
    count = math.prod(shape)
    if len(words) not in (0, 1, count):
        raise ValueError(f"{describe(shape, dtype)} takes {count} values or 1, not {len(words)}")
    if not words:
        return np.broadcast_to(np.zeros((), dtype), shape)
    if dtype.kind == "c":
        elements = from_bytes(bytes.fromhex("".join(words)), (len(words),), dtype)
    elif is_integer(dtype):
        elements = _integers(list(map(_parse_integer, words)), dtype)
    else:
        elements = _floats(list(map(parse_float, words)), dtype, may_overflow)
    return elements.reshape(shape) if len(words) == count else np.broadcast_to(elements[0], shape)


def _floats(numbers: list[float], dtype: np.dtype[Any], may_overflow: bool) -> Tensor:
    with np.errstate(over="ignore"):
        elements = np.array(numbers).astype(dtype)
    overflowed = np.flatnonzero(np.isfinite(numbers) & ~np.isfinite(elements))
    if overflowed.size and not may_overflow:
        raise ValueError(f"{numbers[overflowed[0]]:g} does not fit in {type_name(dtype)}")
    return elements


def _integers(numbers: list[int], dtype: np.dtype[Any]) -> Tensor:
    """Take either reading of the bits, since flag files write `i8` for unsigned values too."""
    bits = 1 if dtype.kind == "b" else bit_width(dtype)
    for number in numbers:
        if not -(1 << bits - 1) <= number < 1 << bits:
            raise ValueError(f"{number} does not fit in {type_name(dtype)}")
    mask = (1 << bits) - 1
    return np.array([number & mask for number in numbers], f"u{dtype.itemsize}").view(dtype)
