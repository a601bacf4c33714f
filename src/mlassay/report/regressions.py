"""The verdict of `history check`, its job summary, and its findings as JSON."""

import math
from collections.abc import Iterator

from mlassay.history.findings import Finding
from mlassay.history.review import Review, compiler_of, findings_table
from mlassay.metrics import TIME, Unit
from mlassay.report.verdicts import Status, Verdict
from mlassay.text import markdown as md

_ROWS_SHOWN = 200


def verdict_of(review: Review) -> Verdict:
    if review.open:
        status = Status.RED
    elif review.unconfirmed or review.missing or review.red_tests or review.misdated:
        status = Status.DOUBTFUL
    elif review.has_gated_series and review.judged and not review.remarks:
        status = Status.GREEN
    else:
        status = Status.INCONCLUSIVE
    return Verdict(status=status, line=review.headline)


def render_review(review: Review) -> Iterator[str]:
    """Yield the Markdown sections, the most important first."""
    yield verdict_of(review).heading
    if review.open:
        yield findings_table(review.open[:_ROWS_SHOWN]).markdown()
    if (more := len(review.open) - _ROWS_SHOWN) > 0:
        yield f"The dashboard has the other {more:,}."
    yield from map(md.text, [*review.remarks, *review.kernel_lines(), review.latest_night_line()])


def finding_object(finding: Finding) -> dict[str, object]:
    shift = finding.shift
    before, after = float(f"{shift.before:.6g}"), float(f"{shift.after:.6g}")
    if finding.metric.unit in (Unit.COUNT, Unit.BYTES):
        before, after = round(shift.before), round(shift.after)
    return {
        "benchmark": finding.key.benchmark,
        "date": finding.first.night,
        "change": round(shift.change, 4) if math.isfinite(shift.change) else None,
        "kind": "drift" if finding.is_drift else "step",
        "config": finding.key.config or None,
        "machine": finding.key.machine or None,
        "before_ms": before if finding.metric is TIME else None,
        "after_ms": after if finding.metric is TIME else None,
        "compiler_before": compiler_of(finding.surely_old.header),
        "compiler_after": compiler_of(finding.surely_new.header),
        "likely_machine": finding.likely_machine,
        "metric": finding.metric.label,
        "status": finding.status,
        "before": before,
        "after": after,
        "earliest_date": finding.earliest.night,
        "latest_date": finding.latest_start.night,
        "commit_before": finding.surely_old.header.tested_commit,
        "commit_after": finding.surely_new.header.tested_commit,
    }
