"""Triage in a workflow: each red job explains its own tests, and the issue quotes the reports."""

import re
from pathlib import Path

from mlassay.ci.files import Part, WorkflowVerdict
from mlassay.ci.posts import VERDICT_LIMIT
from mlassay.errors import BadFileError
from mlassay.records import read_results
from mlassay.storage.files import read_text
from mlassay.text import markdown as md
from mlassay.triage.repro import REPORT_FILE

TRIAGE_FOLDER = "triage"
_SECTION_START = re.compile(r"\n\n(?=### \d+\. )")
_LEFT_OUT = "The rest of the triage is in the artifacts."


def red_test_runs() -> list[Part]:
    """Return the parts that hold red tests. A benchmark's file, or a damaged one, holds none."""

    def is_red(part: Part) -> bool:
        try:
            return any(not record.outcome.green for record in read_results(part.results).records)
        except BadFileError:
            return False

    return list(filter(is_red, Part.found()))


def room_for_triage() -> int:
    """Return the bytes that a verdict must leave free for `with_triage`: up to half of them all."""
    needed = sum(len(f"\n\n{section}".encode()) for section in _all_sections())
    return min(needed, VERDICT_LIMIT // 2)


def with_triage(verdict: WorkflowVerdict) -> WorkflowVerdict:
    """Append the reports that the jobs left, cause by cause, as far as there is room."""
    text, left_out = verdict.markdown, False
    for section in _all_sections():
        if len(f"{text}\n\n{section}".encode()) > VERDICT_LIMIT:
            left_out = True
            break
        text += f"\n\n{section}"
    return verdict.model_copy(update={"markdown": f"{text}\n\n{_LEFT_OUT}" if left_out else text})


def _all_sections() -> list[str]:
    reports = (part.folder / TRIAGE_FOLDER / REPORT_FILE for part in Part.found())
    return [section for path in reports if path.is_file() for section in _sections(path)]


def _sections(report: Path) -> list[str]:
    heading, *causes = _SECTION_START.split(read_text(report).strip())
    job = report.parts[-5]
    folder = "/".join(report.parent.parts[-4:])
    where = md.text(f"The reproducers are in the artifacts of the job {job}, under {folder}.")
    return [f"{heading}\n\n{where}", *causes]
