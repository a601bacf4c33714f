"""A tensor's shape and element type, as a model or a case declares them."""

import re
from dataclasses import dataclass
from typing import Self

from mlassay.errors import BadFileError
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, type_name

DYNAMIC = "?"
"""A dynamic dimension that has no name."""

_BUILTIN_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(\w+|complex<\w+>)>")
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[([\d?,]*)\],(\w+|complex<\w+>)>")
_COMPLEX_TYPES = {"complex<f32>": "cf64", "complex<f64>": "cf128"}


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int | str, ...] | None
    """Each dimension is a size, or the name of a dynamic one. None if the rank is unknown."""
    dtype: str
    """As `type_name` spells it."""

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(values.shape, type_name(values.dtype))

    @classmethod
    def from_mlir(cls, text: str) -> Self | None:
        """Return None for anything but a ranked tensor of an element type that mlassay reads."""
        found = _BUILTIN_TENSOR.fullmatch(text) or _TORCH_TENSOR.fullmatch(text)
        if found is None:
            return None
        dtype = _COMPLEX_TYPES.get(found[2], found[2])
        if dtype not in DTYPES:
            return None
        sizes = re.findall(r"\d+|\?", found[1])
        shape = tuple(size if size == DYNAMIC else int(size) for size in sizes)
        return cls(shape, type_name(DTYPES[dtype]))

    @property
    def dimensions(self) -> tuple[int | str, ...]:
        """The shape, or nothing if the rank is unknown."""
        return self.shape or ()

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def sized(self, dynamic_size: int) -> Shape:
        """Return the shape with this size for every dynamic dimension."""
        return tuple(size if isinstance(size, int) else dynamic_size for size in self.dimensions)

    def accepts(self, given: "TensorType") -> bool:
        """Tell whether a tensor of the given static type can be passed where this is declared."""
        if given.dtype != self.dtype:
            return False
        if self.shape is None:
            return True
        if len(given.dimensions) != len(self.shape):
            return False
        pairs = zip(self.shape, given.dimensions, strict=True)
        return all(isinstance(own, str) or own == size for own, size in pairs)

    def require(self, given: "TensorType", name: str, model: object) -> None:
        """Raise unless the model's input of this type and name accepts the given type."""
        if not self.accepts(given):
            raise BadFileError(
                f"{model} takes '{name}' as {self.dtype} {list(self.dimensions)}, "
                f"but is given {given.dtype} {list(given.dimensions)}"
            )

    def __str__(self) -> str:
        """As in MLIR: `?x4xf32`."""
        if self.shape is None:
            return f"*x{self.dtype}"
        sizes = [str(size) if isinstance(size, int) else DYNAMIC for size in self.shape]
        return "x".join([*sizes, self.dtype])
