"""What `history check` says: in the terminal, in a job summary and as JSON."""

from collections.abc import Iterator, Sequence

from mlassay.perf.change_points import SHORTEST_SERIES
from mlassay.perf.history.findings import Analysis, Finding, Status, findings_of
from mlassay.perf.history.series import History, Point
from mlassay.report import markdown as md
from mlassay.report import verdicts, wording
from mlassay.report.markdown import Table

_NAMES_SHOWN = 10


def verdict_line(analyses: Sequence[Analysis]) -> str:
    count, judged = len(findings_of(analyses, Status.OPEN)), sum(a.judged for a in analyses)
    if not judged:
        return f"No series has the {SHORTEST_SERIES} nights that it takes to judge one"
    found = wording.counted(count, "open regression") if count else "No open regression"
    return f"{found} in {judged:,} series"


def verdict_of(history: History, analyses: Sequence[Analysis]) -> verdicts.Verdict:
    status = verdicts.Status.INCONCLUSIVE
    if findings_of(analyses, Status.OPEN):
        status = verdicts.Status.RED
    elif analyses and not remarks(history, analyses):
        status = verdicts.Status.GREEN
    return verdicts.Verdict(status=status, line=verdict_line(analyses))


def findings_table(findings: Sequence[Finding]) -> Table:
    header = ["Benchmark", "Night", "Change", "Before", "After", "Kind", "Compiler", "Note"]
    return Table(header, list(map(finding_cells, findings)), (2, 3, 4))


def finding_cells(finding: Finding) -> list[str]:
    return [
        str(finding.key),
        f"{finding.first.time:%Y-%m-%d}",
        wording.percent_text(finding.shift.change),
        wording.ms_text(finding.shift.before),
        wording.ms_text(finding.shift.after),
        f"drift until {finding.first_new.time:%Y-%m-%d}" if finding.is_drift else "step",
        _compilers_text(finding),
        _machine_note(finding),
    ]


def remarks(history: History, analyses: Sequence[Analysis]) -> list[str]:
    """Say what the verdict does not cover, so that silence is never taken for health."""
    suspected = [
        f"{finding.key} {wording.percent_text(finding.shift.change)} "
        f"on {finding.first.time:%Y-%m-%d}"
        for finding in findings_of(analyses, Status.SUSPECTED)
    ]
    groups = {
        "Suspected, but could be luck among so many series": suspected,
        "No longer timed": [f"{k} since {t:%Y-%m-%d}" for k, t in history.untimed_since.items()],
        f"Not judged, with fewer than {SHORTEST_SERIES} nights of baseline": [
            str(analysis.key) for analysis in analyses if not analysis.judged
        ],
    }
    return [
        f"{title} ({len(names):,}): {'; '.join(names[:_NAMES_SHOWN])}"
        + ("; and more" if len(names) > _NAMES_SHOWN else "")
        for title, names in groups.items()
        if names
    ]


def render_regressions(history: History, analyses: Sequence[Analysis]) -> Iterator[str]:
    """Yield the Markdown sections, the most needed first."""
    regressions, notes = findings_of(analyses, Status.OPEN), remarks(history, analyses)
    yield verdict_of(history, analyses).heading
    if regressions:
        yield findings_table(regressions).markdown()
    yield from map(md.text, notes)


def finding_object(finding: Finding) -> dict[str, object]:
    return {
        "benchmark": finding.key.benchmark,
        "date": f"{finding.first.time:%Y-%m-%d}",
        "change": round(finding.shift.change, 4),
        "kind": "drift" if finding.is_drift else "step",
        "config": finding.key.config or None,
        "machine": finding.key.machine or None,
        "before_ms": float(f"{finding.shift.before:.6g}"),
        "after_ms": float(f"{finding.shift.after:.6g}"),
        "compiler_before": _compiler(finding.last_old),
        "compiler_after": _compiler(finding.first_new),
        "likely_machine": finding.likely_machine,
    }


def _compiler(point: Point) -> str | None:
    version, commit = point.run.compiler_version, point.run.compiler_commit
    return wording.build_text(version, commit) if version or commit else None


def _compilers_text(finding: Finding) -> str:
    before, after = _compiler(finding.last_old), _compiler(finding.first_new)
    if before == after:
        return f"{before}, unchanged" if before else "not recorded"
    return f"{before or 'not recorded'} → {after or 'not recorded'}"


def _machine_note(finding: Finding) -> str:
    if not finding.likely_machine:
        return ""
    changed = _compiler(finding.last_old) != _compiler(finding.first_new)
    note = "likely the machine: nearly all of its series shifted at once"
    return f"{note}, though the compiler changed too" if changed else note
