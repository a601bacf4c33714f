"""Judging a workflow's jobs. Only what a job handed over can make it green."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlassay.perf.results import read_run
from mlassay.records import Results, read_results
from mlassay.report import markdown as md
from mlassay.report.ci.files import Part, Receipt, load
from mlassay.report.merging import merge_results
from mlassay.report.summary import render_summary
from mlassay.spec.ci_plan import Job, Kind, Plan
from mlassay.system.errors import BadFileError
from mlassay.system.files import read_text

RED, GREEN, SKIPPED = "❌", "✅", "⏭️"

Ending = Literal["success", "failure", "cancelled", "skipped"]
"""How GitHub says that a job ended."""

_BAD_ENDINGS = {
    "failure": "The job failed: see its log.",
    "cancelled": "The job was cancelled, or ran out of time.",
    "skipped": "The job did not run.",
}


@dataclass(frozen=True)
class Row:
    job: str
    check: str
    mark: str
    line: str
    """Markdown."""
    tests: Results | None = None
    report: str = ""
    """The summary that a check other than tests wrote for itself."""

    @property
    def red(self) -> bool:
        return self.mark == RED


def judge_jobs(plan: Plan, endings: Mapping[str, Ending]) -> list[Row]:
    return [row for key, ending in endings.items() for row in _job_rows(plan, key, ending)]


def _job_rows(plan: Plan, key: str, ending: Ending) -> Iterator[Row]:
    job = plan.job(key)
    if ending == "skipped" and job.skipped_if:
        yield Row(job.name, "", SKIPPED, md.text(f"Not run, as {job.skipped_if}."))
        return
    checks = () if ending == "skipped" else job.checks
    rows = [_check_row(job, check, plan.kind(check), Part.found(key, check)) for check in checks]
    yield from rows
    # A job can die after its checks, and a second attempt can leave the first one's files.
    if ending != "success" and not any(row.red for row in rows):
        yield Row(job.name, "", RED, _BAD_ENDINGS[ending])
    elif not rows:
        yield Row(job.name, "", GREEN, "The job passed.")


def _check_row(job: Job, check: str, kind: Kind, parts: list[Part]) -> Row:
    if not parts:
        return Row(job.name, check, RED, "It left no results: see the job's log.")
    if not all(part.receipt.exists() for part in parts):
        return Row(job.name, check, RED, "It did not finish: see the job's log.")
    tests, code = None, 0
    try:
        receipts = {part: load(part.receipt, Receipt) for part in parts}
        code = max((receipt.exit_code for receipt in receipts.values()), key=abs)
        if kind is Kind.TESTS:
            tests = merge_results({p.folder.name: _results(p, r) for p, r in receipts.items()})
            report = render_summary(tests, limit=0)
        else:
            if kind is Kind.BENCHMARKS:
                read_run(parts[0].results)
            report = read_text(parts[0].summary)
    except BadFileError as error:
        why = f"It exited with {code}: see the job's log." if code else f"Lost results: {error}"
        return Row(job.name, check, RED, md.text(why))
    mark, _, line = report.partition("\n")[0].removeprefix("## ").partition(" ")
    if code and mark != RED:
        mark, line = RED, f"It exited with {code}, after: {line}"
    elif tests and tests.incomplete:
        line += f". {md.text(tests.incomplete.splitlines()[0][:200])}"
    return Row(job.name, check, mark, line, tests, "" if tests else report)


def _results(part: Part, receipt: Receipt) -> Results:
    """Read the records, with their configs and cases at the paths that they have here."""

    def here(name: str) -> str:
        inside = Path(name).is_relative_to(receipt.checkout)
        return str(Path.cwd() / Path(name).relative_to(receipt.checkout)) if inside else name

    results = read_results(part.results)
    for record in results.records:
        record.config_file, record.case_folder = here(record.config_file), here(record.case_folder)
    return results
