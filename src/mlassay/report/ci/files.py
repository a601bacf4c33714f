"""The files that the jobs of a workflow hand to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import ValidationError

from mlassay.perf.results import first_problem
from mlassay.records import Stored
from mlassay.system.errors import BadFileError
from mlassay.system.files import read_text, write_atomically

RESULTS_FOLDER = Path("build/ci/results")
PROPOSALS_FOLDER = Path("build/ci/proposed")
VERDICT_FILE = Path("build/ci/verdict.json")

Model = TypeVar("Model", bound=Stored)


class Receipt(Stored):
    """Written once a check has ended, so one that was killed has none."""

    file_format: Literal["mlassay_ci_receipt_v1"]
    exit_code: int
    checkout: Path
    """Where it ran. Its records name files under there, and another runner has them elsewhere."""


class Verdict(Stored):
    """A workflow's summary, short enough for a comment or an issue."""

    file_format: Literal["mlassay_ci_verdict_v1"]
    red: bool
    markdown: str


@dataclass(frozen=True)
class Part:
    """The folder of one check, or of one of its shards."""

    folder: Path

    @classmethod
    def of(cls, job: str, check: str, shard: str | None = None) -> Self:
        return cls(RESULTS_FOLDER / job / check / (shard or "all").replace("/", "-of-"))

    @classmethod
    def found(cls, job: str = "*", check: str = "*", folder: Path = RESULTS_FOLDER) -> list[Self]:
        return [cls(path) for path in sorted(folder.glob(f"{job}/{check}/*/"))]

    @property
    def results(self) -> Path:
        return self.folder / "results.json"

    @property
    def summary(self) -> Path:
        return self.folder / "summary.md"

    @property
    def receipt(self) -> Path:
        return self.folder / "receipt.json"


def store(path: Path, content: Stored) -> None:
    write_atomically(path, content.model_dump_json(indent=1) + "\n")


def load(path: Path, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(read_text(path))
    except ValidationError as error:
        raise BadFileError(f"{path} is not what was expected ({first_problem(error)})") from error
