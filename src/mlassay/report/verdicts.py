"""What a command concludes, as data. Its heading in a summary is made from this, never read."""

from enum import StrEnum
from typing import Literal

from mlassay.records import Redacted, Stored


class Status(StrEnum):
    RED = "red"
    DOUBTFUL = "doubtful"
    """Something that should have been judged could not be."""
    INCONCLUSIVE = "inconclusive"
    """Nothing failed, but there was too little to judge by."""
    SKIPPED = "skipped"
    GREEN = "green"

    @property
    def mark(self) -> str:
        return _MARKS[self]


_MARKS = {
    Status.RED: "❌",
    Status.DOUBTFUL: "⚠️",
    Status.INCONCLUSIVE: "⚪",
    Status.SKIPPED: "⏭️",
    Status.GREEN: "✅",
}


class Verdict(Stored):
    status: Status
    line: Redacted
    """One line of Markdown."""

    def __str__(self) -> str:
        return f"{self.status.mark} {self.line}"

    @property
    def heading(self) -> str:
        return f"## {self}"


class ReportFile(Stored):
    """What --report-file holds: a command's verdict, and the summary that goes with it."""

    file_format: Literal["mlassay_report_v1"] = "mlassay_report_v1"
    verdict: Verdict
    sections: list[Redacted]
    """Markdown, the most important first. Any of them can be left out for lack of room."""
