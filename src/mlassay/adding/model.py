"""What `add` needs to know of a model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlassay.cases.case_file import CaseFile, InputSpec
from mlassay.errors import UnfitError
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer
from mlassay.references.noise import noise_size, with_output_noise
from mlassay.references.tolerances import (
    Checks,
    UnstableError,
    derive_check,
    refuse_useless_checks,
    refuse_useless_outputs,
)
from mlassay.references.witnesses import Witness

_NOISY_RUNS = 8


@dataclass(frozen=True)
class Port:
    """One input or output, as the model declares it."""

    name: str
    dtype: np.dtype[Any]
    sides: tuple[int | str, ...] | None = None
    """Each is a size or a dynamic dimension's name. None if even the rank is not known."""
    example: Tensor | None = None
    """The values with which the model was traced."""
    table_rows: int = 0
    """For integers that look up rows of a constant table, how many rows it has."""


@dataclass(frozen=True)
class Sample:
    """The inputs of one test, and any outputs that the user expects of them."""

    name: str
    batch_size: int
    specs: tuple[InputSpec, ...]
    values: tuple[Tensor, ...]
    expected: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def witnesses(self) -> list[Witness]:
        if not self.expected:
            return []
        return [Witness("expected", "the expected outputs", self.expected)]


class Model(ABC):
    """A model in one format. Its constructor reads or exports it, and sets these attributes."""

    origin: str
    """How messages name it."""
    inputs: list[Port]
    outputs: list[Port]
    document: CaseFile
    """Its `case.json`, without inputs and outputs."""
    files: dict[str, bytes | Path]
    """What the case's folder gets, by name."""

    @abstractmethod
    def checks(self, sample: Sample, trusted: str | None) -> dict[str, Checks]:
        """Compute the references. Return their checks by precision, the model's own first."""

    @property
    def has_dynamic_inputs(self) -> bool:
        return any(
            port.sides is None or not all(isinstance(side, int) for side in port.sides)
            for port in self.inputs
        )

    def black_box_checks(
        self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], sample: Sample
    ) -> Checks:
        """Derive checks for a model that can be run, but not rewritten.

        Noise on the inputs shows how the model amplifies errors, and changes every rounding in it.
        """
        precision, random = self.document.precision, np.random.default_rng(0)
        names = [port.name for port in self.outputs]
        exact = dict(zip(names, run(sample.values), strict=True))
        refuse_useless_outputs(exact, self.origin)
        size = noise_size(DTYPES[precision])
        runs = [run([_noisy(x, size, random) for x in sample.values]) for _ in range(_NOISY_RUNS)]
        method = f"noise of {size:.2g} on the inputs and the outputs"
        checks = {}
        for port, results in zip(self.outputs, zip(*runs, strict=True), strict=True):
            noisy = with_output_noise(results, DTYPES[precision])
            try:
                check = derive_check(
                    port.name, port.dtype, exact[port.name], noisy, precision, method
                )
            except UnstableError as error:
                raise UnfitError(f"{self.origin} cannot be checked: {error}") from error
            checks[port.name] = check
        refuse_useless_checks(checks, precision, self.origin)
        return checks


def with_sources(checks: Checks, sample: Sample, source: str) -> Checks:
    """Say where a black box's references come from. The user's own, if any, take their place."""
    found = {name: replace(check, source=source) for name, check in checks.items()}
    for witness in sample.witnesses:
        for name in witness.outputs:
            found[name] = witness.vouching_for(checks[name], "The expected outputs, as given.")
    return found


def precision_of(type_names: Collection[str]) -> str:
    """Return the narrowest float type that a model uses, which sets the size of its errors."""
    return next((name for name in ("bf16", "f16", "f32", "f64") if name in type_names), "f32")


def _noisy(values: Tensor, size: float, random: np.random.Generator) -> Tensor:
    """Whole numbers stay as they are: they may be masks or sizes."""
    if is_integer(values.dtype) or values.dtype.kind == "c":
        return values
    wide = values.astype(np.float64)
    noisy = wide * (1 + random.uniform(-size, size, values.shape))
    return np.where(wide == np.floor(wide), wide, noisy).astype(values.dtype)
