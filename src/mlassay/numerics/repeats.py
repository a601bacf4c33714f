"""A large tensor that is a small one repeated along some of its axes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlassay.numerics.element_types import Shape, Tensor


@dataclass(frozen=True)
class Repeats:
    small_shape: Shape
    sources: Mapping[int, Tensor]
    """By axis: for each place along it in the large tensor, the place that it copies."""

    def unfold(self, small: Tensor) -> Tensor:
        """Return the large tensor, flat."""
        values = small.reshape(self.small_shape)
        # The last axis first, while the tensor is small: the others are copied in whole rows.
        for axis in sorted(self.sources, reverse=True):
            values = values.take(self.sources[axis], axis)
        return values.ravel()

    def fold(self, large: Tensor) -> Tensor:
        """Return the first copy of each element. Each must have one."""
        values = self._shaped(large)
        for axis in sorted(self.sources):
            values = values.take(np.unique(self.sources[axis], return_index=True)[1], axis)
        return values

    def mean(self, large: Tensor) -> Tensor:
        """Return the mean of each element's copies."""
        values = self._shaped(large)
        for axis, sources in sorted(self.sources.items()):
            copies = (values.compress(sources == place, axis) for place in np.unique(sources))
            with np.errstate(all="ignore"):
                values = np.stack([some.mean(axis, np.float64) for some in copies], axis)
        return values

    def hold_for(self, large: Tensor) -> bool:
        """Tell whether all copies of each element have the same bits."""
        bits = large.ravel().view(f"u{large.itemsize}")
        return np.array_equal(self.unfold(self.fold(bits)), bits)

    def _shaped(self, large: Tensor) -> Tensor:
        shape = list(self.small_shape)
        for axis, sources in self.sources.items():
            shape[axis] = sources.size
        return large.reshape(shape)
