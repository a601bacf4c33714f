"""One summary of all jobs: the verdict, a row for each check, then as much detail as fits."""

from collections.abc import Sequence

from mlassay.report import markdown as md
from mlassay.report.ci.rows import GREEN, RED, SKIPPED, Row
from mlassay.report.perf_wording import counted, within
from mlassay.report.summary import render_summary

_FOLD_BYTES = 400
"""Set aside for a fold's tags and title."""
_NO_ROOM = "There is no room for the rest here. The job's artifact has it all."


def render_workflow(rows: Sequence[Row], notes: Sequence[str], limit: int) -> str:
    cells = [[md.text(row.job), md.text(row.check), f"{row.mark} {row.line}"] for row in rows]
    sections = [f"## {verdict_line(rows)}", md.table(["Job", "Check", "Result"], cells), *notes]
    detailed = sorted((row for row in rows if row.tests or row.report), key=lambda row: not row.red)
    for index, row in enumerate(detailed):
        # The red ones share all the room, and the others what they leave.
        sharing = sum(other.red == row.red for other in detailed[index:])
        room = limit - sum(len(section.encode()) + 2 for section in sections)
        details = _details(row, room // sharing - _FOLD_BYTES)
        sections.append(md.folded(f"{row.mark} {row.job}: {row.check}", details))
    return within(sections, limit)


def verdict_line(rows: Sequence[Row]) -> str:
    if red := dict.fromkeys(row.job for row in rows if row.red):
        return f"{RED} Failed: {md.text(', '.join(red))}"
    skipped = sum(row.mark == SKIPPED for row in rows)
    unsure = sum(row.mark not in (GREEN, SKIPPED) for row in rows)
    gaps = [f"{skipped} not run"] * bool(skipped) + [f"{unsure} inconclusive"] * bool(unsure)
    if gaps:
        return f"⚪ Nothing failed, with {' and '.join(gaps)}"
    return f"{GREEN} {counted(len(rows), 'check')} passed"


def _details(row: Row, room: int) -> str:
    if row.tests:
        return render_summary(row.tests, limit=room).rstrip()
    # Any other cut could fall inside a code block or a fold.
    tables = row.report.partition("\n\n<details>")[0].partition("\n\n### ")[0]
    choices = (row.report.rstrip(), f"{tables}\n\n{_NO_ROOM}")
    return next((text for text in choices if len(text.encode()) <= room), _NO_ROOM)
