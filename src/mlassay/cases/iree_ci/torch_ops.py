"""IREE's `torch_ops`: a folder with one MLIR file and `run_module_io.json`.

Its inputs are formulas over seeded random numbers. It is either compared with references as
`numpy.allclose` would, or timed and held against the config's `golden_times_ms`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, FiniteFloat, NonNegativeInt, model_validator

from mlassay.cases.case import Argument, Case, FileFinder, Flag, Invocation
from mlassay.cases.goldens import TimingRule
from mlassay.cases.iree_ci.artifacts import Url, by_manifest
from mlassay.cases.suite import Suite
from mlassay.config.reading import Document, read_document
from mlassay.errors import BadFileError
from mlassay.machine.facts import require_memory
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer, type_name
from mlassay.numerics.tensor_files import read_npy
from mlassay.numerics.tolerance import Bound, Tolerance

TEST_FILE = "run_module_io.json"
_ELEMENT_LIMIT = 1 << 31


def _numpy_type(name: str) -> str:
    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401  # Gives numpy bfloat16 and the like.
    try:
        known = type_name(np.dtype(name)) in DTYPES
    except TypeError:
        known = False
    if not known:
        raise ValueError(f"'{name}' is not a numeric type of numpy, such as float16")
    return name


class _Formula(Document):
    """Values uniform from `offset` to `offset + coeff`, cast to the type."""

    shape: tuple[NonNegativeInt, ...]
    dtype: Annotated[str, AfterValidator(_numpy_type)] = "float32"
    coeff: FiniteFloat = 1
    offset: FiniteFloat = 0

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if math.prod(self.shape) > _ELEMENT_LIMIT:
            raise ValueError("the shape has more than the limit of 2^31 elements")
        return self

    def draw(self, generator: np.random.RandomState) -> Tensor:
        require_memory(8 * math.prod(self.shape), f"an input of the shape {list(self.shape)}")
        values = generator.random_sample(self.shape)
        values *= self.coeff
        values += self.offset
        return values.astype(self.dtype)


class _FormulaInput(Document):
    formula: _Formula = Field(alias="Formula")


class _ReferenceFile(Document):
    url: Url | None = None
    value: str | None = None
    """A file in the test's folder, which counts if there is no URL."""

    @model_validator(mode="after")
    def _is_given(self) -> Self:
        if not (self.url or self.value):
            raise ValueError("give a 'url', or a file's name as 'value'")
        return self


class _TestFile(Document):
    function_name: str = "main"
    flat_args: tuple[_FormulaInput, ...] = ()
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    rtol: Bound = 1e-5
    atol: Bound = 1e-8
    equal_nan: bool = False
    mode: Literal["compare", "benchmark"] = "compare"
    file_name: str = "test.mlir"
    expected_output: tuple[_ReferenceFile, ...] | None = None
    # These two say where the old harness put its files.
    vmfb_name: Any = None
    azure_blob: Any = None

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.mode == "compare" and not self.expected_output:
            raise ValueError("a test in the mode 'compare' needs an 'expected_output'")
        return self


@dataclass(frozen=True, kw_only=True)
class TorchOpCase(Case):
    test: _TestFile
    reference_files: tuple[str, ...]

    wrong_output_needs_kind: ClassVar[bool] = True

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        references = [
            self._reference(f"result {index}", files.locate(name))
            for index, name in enumerate(self.reference_files)
        ]
        # The references were made from numpy's legacy generator, seeded once for all inputs.
        generator = np.random.RandomState(self.test.seed)
        inputs = [entry.formula.draw(generator) for entry in self.test.flat_args]
        # An integer formula that keeps the default range is cast to zeros.
        blank = references and inputs and not any(map(np.any, inputs))
        return Invocation(
            self.test.function_name,
            tuple(Argument(f"input_{index}", tensor) for index, tensor in enumerate(inputs)),
            tuple(references),
            unchecked=("every input is zero",) if blank else (),
        )

    def _reference(self, name: str, path: Path) -> Reference:
        with path.open("rb") as file:
            values = read_npy(file, path)
        if not (self.test.equal_nan or is_integer(values.dtype)) and np.isnan(values).any():
            raise BadFileError(f"{path} holds NaN, which nothing matches without 'equal_nan'")
        tolerance = Tolerance(atol=self.test.atol, rtol=self.test.rtol)
        return Reference(name, values.shape, values.dtype, values, tolerance, signless=True)


def read_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    if TEST_FILE not in files:
        return []
    file = folder / TEST_FILE
    try:
        test, remote = read_document(file, _TestFile), by_manifest(suite)
    except BadFileError as error:
        return [Case(suite, folder, file, problem=str(error))]
    timed = test.mode == "benchmark"
    names = []
    if test.expected_output and not timed:
        for output in test.expected_output:
            names.append(remote.add(output.url) if output.url else str(output.value))
    case = TorchOpCase(
        suite,
        folder,
        file,
        modules=(test.file_name,),
        remote_files=remote.by_name,
        marks=("benchmark",) if timed else (),
        timing=TimingRule("first", needs_golden=True) if timed else None,
        test=test,
        reference_files=tuple(names),
    )
    return [case]
