"""What `add` needs to know of a model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from mlassay.cases.builder import CaseBuilder, Inputs, input_values
from mlassay.errors import UnfitError
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tensor_type import DYNAMIC, TensorType
from mlassay.references.noise import black_box_checks
from mlassay.references.proof import Checks
from mlassay.references.witnesses import Witness
from mlassay.storage.download import Report

AFTER = ".after"
"""Ends the name of the output that holds the new value of some state."""

Signature = Mapping[str, TensorType]
"""A model's inputs or outputs by name, in its order. Every dynamic dimension has a name."""


@dataclass(frozen=True)
class InputSet:
    """The inputs of one test, and any outputs that the user expects of them."""

    name: str
    batch_size: int
    inputs: Inputs
    expected: Mapping[str, Tensor]
    given: Collection[str] = ()
    """The inputs for which the user has values."""

    @property
    def witnesses(self) -> list[Witness]:
        if not self.expected:
            return []
        return [Witness("expected", "the expected outputs", self.expected)]


class UserModel(ABC):
    """A model in one format.

    The subclass's constructor reads or exports it, and sets the attributes. `add` then chooses
    inputs from those, and calls `checks` once for each test.
    """

    inputs: Signature
    outputs: Signature
    precision: str
    case: CaseBuilder
    """With the model's files and keys, and no tests yet."""
    can_be_fixed = False
    """Whether a run can fix its dynamic dimensions to the sizes of a test."""
    most_kept: int | None = None
    """Of an output with more elements, the case stores a sample and the sums of the rest."""

    def __init__(self, origin: str, report: Report) -> None:
        self.report = report
        self.origin = origin
        """How messages name the model."""
        self.examples: Mapping[str, Tensor] = {}
        """The inputs with which it was traced."""
        self.table_rows: dict[str, int] = {}
        """For each input that looks up rows of a constant table, how many rows that has."""
        self.warnings: list[str] = []

    @abstractmethod
    def checks(self, test: InputSet, trusted: str | None) -> dict[str, Checks]:
        """Compute the references. Return their checks by precision, the model's own first."""

    @property
    def has_dynamic_inputs(self) -> bool:
        return not all(declared.is_static for declared in self.inputs.values())

    def black_box_checks(
        self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], test: InputSet
    ) -> Checks:
        types = {name: DTYPES[declared.dtype] for name, declared in self.outputs.items()}
        inputs = input_values(test.inputs)
        given = [*inputs, *test.expected.values()]
        return black_box_checks(run, inputs, types, self.precision, self.origin, given)


def with_sources(checks: Checks, test: InputSet, source: str, recorded_by: str) -> Checks:
    """Say where a black box's references come from. The user's own, if any, take their place."""
    found = {}
    for name, check in checks.items():
        found[name] = replace(check, source=source, recorded_by=recorded_by)
    for witness in test.witnesses:
        for name in witness.outputs:
            found[name] = witness.vouching_for(checks[name], "The expected outputs, as given.")
    return found


def random_error(origin: str, operators: Sequence[str]) -> UnfitError:
    return UnfitError(
        f"{origin} draws random numbers in {', '.join(dict.fromkeys(operators))}, so its results "
        "differ from run to run and from stack to stack. Make those numbers an input of the model, "
        "or export it in evaluation mode if it is in training mode."
    )


def dynamic_axes(signature: Signature) -> dict[str, str]:
    """Name the dimension at each INPUT:AXIS that is dynamic."""
    found = {}
    for name, declared in signature.items():
        for axis, size in enumerate(declared.dimensions):
            if isinstance(size, str):
                found[f"{name}:{axis}"] = size
    return found


def with_named_dimensions(declared: TensorType, name: str) -> TensorType:
    """Name each unnamed dynamic dimension for its place, so that no two are taken to be equal."""
    if declared.shape is None:
        return declared
    shape = list(declared.shape)
    for axis, size in enumerate(shape):
        if size == DYNAMIC:
            shape[axis] = f"{name}:{axis}"
    return TensorType(tuple(shape), declared.dtype)


def precision_of(type_names: Collection[str]) -> str:
    """Return the narrowest float type that a model uses, which sets the size of its errors."""
    for name in ("bf16", "f16", "f32", "f64"):
        if name in type_names:
            return name
    return "f32"
