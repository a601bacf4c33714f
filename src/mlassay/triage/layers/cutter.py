"""What the search needs of a model's form. Only this differs between MLIR and ONNX."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.graphs.network import Cut, Network


class CannotCutError(Exception):
    """No case can express the piece, or the reference cannot compute it."""


class Cutter(ABC):
    """Makes pieces of a model cases, with the inputs that they get in a right run of it."""

    network: Network
    identity: object
    """For the journal: what the pieces' inputs and references depend on, as JSON can hold it."""

    @abstractmethod
    def expect_wrong(self, matched: list[bool]) -> None:
        """Give the pieces references from now on. `matched` is the verdict on each output."""

    @abstractmethod
    def draft(self, cut: Cut, folder: Path, cleanup: ExitStack) -> Case:
        """Return the piece for one trial. It reads its weights where the model has them.

        `cleanup` is closed when the trial is over.
        """

    @abstractmethod
    def write(self, cut: Cut, folder: Path, description: str) -> Case:
        """Write the piece as a case that needs no other file."""

    def type_text(self, name: str) -> str:
        return str(self.network.types.get(name, "?"))
