"""`mlassay github summary`: judging a workflow's jobs, and summarizing them all in one place.

A check is green only if its job handed over the files that show it. XFAIL updates are written as
copies of the configs, for a person to commit.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlassay.bench.results import read_run
from mlassay.ci.jobs import PROPOSALS_FOLDER, Part, Receipt
from mlassay.ci.plan import Kind, PlannedJob, WorkflowPlan
from mlassay.config.reading import parse_json5
from mlassay.errors import BadFileError, MlassayError
from mlassay.records import Results, read_results, read_stored
from mlassay.report.merging import merge_results
from mlassay.report.summary import render_summary, verdict_of
from mlassay.report.verdicts import ReportFile, Status, Verdict
from mlassay.storage.files import write_atomically
from mlassay.storage.redaction import redact, without_secrets
from mlassay.text import markdown as md
from mlassay.text.wording import counted
from mlassay.xfails.updates import FileEdit, plan_update

JobEnding = Literal["success", "failure", "cancelled", "skipped"]
"""How GitHub says that a job ended."""

_BAD_ENDINGS = {
    "failure": "The job failed: see its log.",
    "cancelled": "The job was cancelled, or ran out of time.",
    "skipped": "The job did not run.",
}

_FOLD_BYTES = 400
"""Set aside for a fold's tags and title."""

_DIFF_LINES = 100
_LINE_LENGTH = 200


@dataclass(frozen=True)
class CheckResult:
    """One row of the summary. `check` is empty if the row is about the job as a whole."""

    job: str
    check: str
    status: Status
    line: str
    """Markdown."""
    tests: Results | None = None
    sections: Sequence[str] = ()
    """The summary that a check other than tests wrote for itself."""

    @property
    def red(self) -> bool:
        return self.status is Status.RED


def judge_jobs(plan: WorkflowPlan, endings: Mapping[str, JobEnding]) -> list[CheckResult]:
    results: list[CheckResult] = []
    for key, ending in endings.items():
        results += _judge_job(plan, key, ending)
    return results


def _judge_job(plan: WorkflowPlan, key: str, ending: JobEnding) -> Iterator[CheckResult]:
    job = plan.job(key)
    if ending == "skipped" and job.skipped_if:
        yield CheckResult(job.name, "", Status.SKIPPED, md.text(f"Not run, as {job.skipped_if}."))
        return
    judged = []
    if ending != "skipped":
        for check in job.checks:
            judged.append(_judge_check(job, check, plan.kind(check), Part.found(key, check)))
    yield from judged
    # A job can die after its checks, and a second attempt can leave the first one's files.
    if ending != "success" and not any(result.red for result in judged):
        yield CheckResult(job.name, "", Status.RED, _BAD_ENDINGS[ending])
    elif not judged:
        yield CheckResult(job.name, "", Status.GREEN, "The job passed.")


def _judge_check(job: PlannedJob, check: str, kind: Kind, parts: list[Part]) -> CheckResult:
    if not parts:
        return CheckResult(job.name, check, Status.RED, "It left no results: see the job's log.")
    if not all(part.receipt.exists() for part in parts):
        return CheckResult(job.name, check, Status.RED, "It did not finish: see the job's log.")
    tests, code = None, 0
    try:
        receipts = {part: read_stored(part.receipt, Receipt) for part in parts}
        code = max((receipt.exit_code for receipt in receipts.values()), key=abs)
        if kind is Kind.TESTS:
            tests = merge_results({p.folder.name: _results(p, r) for p, r in receipts.items()})
            report = ReportFile(verdict=verdict_of(tests), sections=[])
        else:
            if kind is Kind.BENCHMARKS:
                read_run(parts[0].results)  # Only to find a lost or damaged file.
            report = read_stored(parts[0].report, ReportFile)
    except BadFileError as error:
        why = f"It exited with {code}: see the job's log." if code else f"Lost results: {error}"
        return CheckResult(job.name, check, Status.RED, md.text(why))
    status, line = report.verdict.status, report.verdict.line
    if code and status is not Status.RED:
        status, line = Status.RED, f"It exited with {code}, after: {line}"
    elif tests and tests.incomplete:
        line += f". {md.text(tests.incomplete.splitlines()[0][:200])}"
    return CheckResult(job.name, check, status, line, tests, report.sections)


def _results(part: Part, receipt: Receipt) -> Results:
    """Read the records, with their configs and cases at the paths that they have here."""

    def here(name: str) -> str:
        inside = Path(name).is_relative_to(receipt.checkout)
        return str(Path.cwd() / Path(name).relative_to(receipt.checkout)) if inside else name

    results = read_results(part.results)
    for record in results.records:
        record.config_file, record.case_folder = here(record.config_file), here(record.case_folder)
    return results


def render_workflow(results: Sequence[CheckResult], notes: Sequence[str], limit: int) -> str:
    """Give the verdict, a row for each check, then as much detail as fits in `limit` bytes."""
    cells = [
        [result.job, result.check, md.Markdown(f"{result.status.mark} {result.line}")]
        for result in results
    ]
    sections = [
        workflow_verdict(results).heading,
        md.Table(["Job", "Check", "Result"], cells).markdown(),
        *notes,
    ]
    detailed = sorted(
        (result for result in results if result.tests or result.sections),
        key=lambda result: not result.red,
    )
    for index, result in enumerate(detailed):
        # The red ones share all the room, and the others what they leave.
        sharing = sum(other.red == result.red for other in detailed[index:])
        room = limit - sum(len(section.encode()) + 2 for section in sections)
        details = _details(result, room // sharing - _FOLD_BYTES)
        sections.append(md.folded(f"{result.status.mark} {result.job}: {result.check}", details))
    return md.within(sections, limit)


def workflow_verdict(results: Sequence[CheckResult]) -> Verdict:
    if red := dict.fromkeys(result.job for result in results if result.red):
        return Verdict(status=Status.RED, line=f"Failed: {md.text(', '.join(red))}")
    skipped = sum(result.status is Status.SKIPPED for result in results)
    unsure = sum(result.status not in (Status.GREEN, Status.SKIPPED) for result in results)
    gaps = []
    if skipped:
        gaps.append(f"{skipped} not run")
    if unsure:
        gaps.append(f"{unsure} inconclusive")
    if gaps:
        line = f"Nothing failed, with {' and '.join(gaps)}"
        return Verdict(status=Status.INCONCLUSIVE, line=line)
    return Verdict(status=Status.GREEN, line=f"{counted(len(results), 'check')} passed")


def _details(result: CheckResult, room: int) -> str:
    if result.tests:
        return render_summary(result.tests, limit=room).rstrip()
    return md.within(result.sections, room).rstrip()


def propose_lists(results: Sequence[CheckResult]) -> list[str]:
    """Write copies of the configs with updated XFAIL lists, and return Markdown on them."""
    shutil.rmtree(PROPOSALS_FOLDER, ignore_errors=True)
    # All checks together, as several may need an edit to the same file.
    records = []
    for result in results:
        if result.tests:
            records += result.tests.records
    if all(record.outcome.green for record in records):
        return []
    try:
        edits = [
            edit for edit in plan_update(records).edits if edit.path.is_relative_to(Path.cwd())
        ]
    except MlassayError as error:
        return [md.text(f"No XFAIL update can be suggested: {error}"[:1000])]
    if not edits:
        return []
    lines, notes, withheld = [], [], []
    for edit in edits:
        name = edit.path.relative_to(Path.cwd())
        if _holds_secrets(edit):  # A copy without them would wipe them out once it is unpacked.
            withheld.append(str(name))
        else:
            write_atomically(PROPOSALS_FOLDER / name, edit.after)
        # Redacted first, since a credential that is cut short is not recognised.
        lines += [line[:_LINE_LENGTH] for line in redact(edit.diff()).splitlines()]
    if len(withheld) < len(edits):
        notes.append(
            "The artifact `proposed-lists` holds the configs with updated XFAIL lists. Unpack it "
            "over the checkout, unless a failure is a regression."
        )
    if withheld:
        notes.append(
            f"No copy is made of {md.text(', '.join(withheld))}, whose `environment` holds "
            "credentials. Run `mlassay update-xfails` on the results."
        )
    if len(lines) > _DIFF_LINES:
        lines[_DIFF_LINES:] = [f"and {len(lines) - _DIFF_LINES:,} more lines"]
    return [*notes, md.folded("Suggested XFAIL update", md.code_block("\n".join(lines), "diff"))]


def _holds_secrets(edit: FileEdit) -> bool:
    environment = parse_json5(edit.after.removeprefix("\ufeff"), edit.path).get("environment", {})
    return bool(without_secrets(environment) != environment)
