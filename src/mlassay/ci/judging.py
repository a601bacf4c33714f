"""Judging a workflow's jobs. Only what a job handed over can make it green."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlassay.bench.results import read_run
from mlassay.ci.files import Part, Receipt
from mlassay.ci.plan import Kind, Plan, PlannedJob
from mlassay.errors import BadFileError
from mlassay.records import Results, read_results, read_stored
from mlassay.report.merging import merge_results
from mlassay.report.summary import verdict_of
from mlassay.report.verdicts import Report, Status, Verdict
from mlassay.storage.files import read_text
from mlassay.text import markdown as md

Ending = Literal["success", "failure", "cancelled", "skipped"]
"""How GitHub says that a job ended."""

_BAD_ENDINGS = {
    "failure": "The job failed: see its log.",
    "cancelled": "The job was cancelled, or ran out of time.",
    "skipped": "The job did not run.",
}


@dataclass(frozen=True)
class CheckResult:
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


def judge_jobs(plan: Plan, endings: Mapping[str, Ending]) -> list[CheckResult]:
    return [result for key, ending in endings.items() for result in _judge_job(plan, key, ending)]


def _judge_job(plan: Plan, key: str, ending: Ending) -> Iterator[CheckResult]:
    job = plan.job(key)
    if ending == "skipped" and job.skipped_if:
        yield CheckResult(job.name, "", Status.SKIPPED, md.text(f"Not run, as {job.skipped_if}."))
        return
    checks = () if ending == "skipped" else job.checks
    judged = [
        _judge_check(job, check, plan.kind(check), Part.found(key, check)) for check in checks
    ]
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
            report = Report(verdict=verdict_of(tests), sections=[])
        else:
            if kind is Kind.BENCHMARKS:
                read_run(parts[0].results)
            report = _report(parts[0], code)
    except BadFileError as error:
        why = f"It exited with {code}: see the job's log." if code else f"Lost results: {error}"
        return CheckResult(job.name, check, Status.RED, md.text(why))
    status, line = report.verdict.status, report.verdict.line
    if code and status is not Status.RED:
        status, line = Status.RED, f"It exited with {code}, after: {line}"
    elif tests and tests.incomplete:
        line += f". {md.text(tests.incomplete.splitlines()[0][:200])}"
    return CheckResult(job.name, check, status, line, tests, report.sections)


def _report(part: Part, exit_code: int) -> Report:
    if part.report.exists():
        return read_stored(part.report, Report)
    # Release 0.1 handed over only Markdown, which is shown but never judged.
    status = Status.RED if exit_code else Status.INCONCLUSIVE
    verdict = Verdict(status=status, line=f"It exited with {exit_code}, and left no verdict.")
    return Report(verdict=verdict, sections=[read_text(part.summary)])


def _results(part: Part, receipt: Receipt) -> Results:
    """Read the records, with their configs and cases at the paths that they have here."""

    def here(name: str) -> str:
        inside = Path(name).is_relative_to(receipt.checkout)
        return str(Path.cwd() / Path(name).relative_to(receipt.checkout)) if inside else name

    results = read_results(part.results)
    for record in results.records:
        record.config_file, record.case_folder = here(record.config_file), here(record.case_folder)
    return results
