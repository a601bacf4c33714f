"""One summary of all jobs: the verdict, a row for each check, then as much detail as fits."""

from collections.abc import Sequence

from mlassay.ci.judging import CheckResult
from mlassay.report.summary import render_summary
from mlassay.report.verdicts import Status, Verdict
from mlassay.text import markdown as md
from mlassay.text.markdown import within
from mlassay.text.wording import counted

_FOLD_BYTES = 400
"""Set aside for a fold's tags and title."""


def render_workflow(results: Sequence[CheckResult], notes: Sequence[str], limit: int) -> str:
    cells = [
        [result.job, result.check, md.Markdown(f"{result.status.mark} {result.line}")]
        for result in results
    ]
    sections = [
        verdict_of(results).heading,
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
    return within(sections, limit)


def verdict_of(results: Sequence[CheckResult]) -> Verdict:
    if red := dict.fromkeys(result.job for result in results if result.red):
        return Verdict(status=Status.RED, line=f"Failed: {md.text(', '.join(red))}")
    skipped = sum(result.status is Status.SKIPPED for result in results)
    unsure = sum(result.status not in (Status.GREEN, Status.SKIPPED) for result in results)
    gaps = [f"{skipped} not run"] * bool(skipped) + [f"{unsure} inconclusive"] * bool(unsure)
    if gaps:
        return Verdict(
            status=Status.INCONCLUSIVE, line=f"Nothing failed, with {' and '.join(gaps)}"
        )
    return Verdict(status=Status.GREEN, line=f"{counted(len(results), 'check')} passed")


def _details(result: CheckResult, room: int) -> str:
    if result.tests:
        return render_summary(result.tests, limit=room).rstrip()
    return within(result.sections, room).rstrip()
