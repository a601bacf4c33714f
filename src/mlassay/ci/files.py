"""The files that the jobs of a workflow hand to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from mlassay.records import Stored

RESULTS_FOLDER = Path("build/ci/results")
PROPOSALS_FOLDER = Path("build/ci/proposed")
VERDICT_FILE = Path("build/ci/verdict.json")


class Receipt(Stored):
    """Written once a check has ended, so one that was killed has none."""

    file_format: Literal["mlassay_ci_receipt_v1"]
    exit_code: int
    checkout: Path
    """Where it ran. Its records name files under there, and another runner has them elsewhere."""


class WorkflowVerdict(Stored):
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
    def report(self) -> Path:
        """A benchmark's or a history check's verdict. That of tests follows from their results."""
        return self.folder / "report.json"

    @property
    def receipt(self) -> Path:
        return self.folder / "receipt.json"
