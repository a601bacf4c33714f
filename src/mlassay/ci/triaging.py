"""Triage in a workflow: each red job explains its own tests, and the issue quotes the reports."""

from pydantic import ValidationError

from mlassay.ci.jobs import Part, WorkflowVerdict
from mlassay.ci.posts import VERDICT_LIMIT
from mlassay.errors import BadFileError
from mlassay.records import read_results
from mlassay.report.triage import SECTIONS_FILE, TriageReport
from mlassay.storage.files import read_text
from mlassay.text import markdown as md

TRIAGE_FOLDER = "triage"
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
    text = verdict.markdown
    for section in _all_sections():
        if len(f"{text}\n\n{section}".encode()) > VERDICT_LIMIT:
            text += f"\n\n{_LEFT_OUT}"
            break
        text += f"\n\n{section}"
    return verdict.model_copy(update={"markdown": text})


def _all_sections() -> list[str]:
    sections = []
    for part in Part.found():
        file = part.folder / TRIAGE_FOLDER / SECTIONS_FILE
        if not file.is_file():
            continue
        try:
            report = TriageReport.model_validate_json(read_text(file))
        except ValidationError:  # A damaged artifact must not keep the issue from being filed.
            sections.append(_LEFT_OUT)
            continue
        job, folder = file.parts[-5], "/".join(file.parent.parts[-4:])
        where = md.text(f"The reproducers are in the artifacts of the job {job}, under {folder}.")
        sections += [f"{report.heading}\n\n{where}", *report.causes]
    return sections
