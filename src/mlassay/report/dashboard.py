"""The dashboard: one HTML file that needs no server and no network."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlassay.perf.history.findings import Analysis, Status, findings_of
from mlassay.perf.history.series import History
from mlassay.report import charts, regressions, wording

_ROWS_SHOWN = 200


def render_dashboard(history: History, analyses: Sequence[Analysis]) -> str:
    templates = Environment(
        loader=PackageLoader("mlassay.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    failing = [
        (key, course)
        for key, course in sorted(history.courses.items())
        if course.latest.outcome and not course.latest.outcome.green
    ]
    grown = [
        (key, course)
        for key, course in history.courses.items()
        if course.first_error and (course.latest.error or 0) > course.first_error
    ]
    grown.sort(key=lambda item: (item[1].first_error or 0) / (item[1].latest.error or 1))
    listed = [key for key, _ in (*failing[:_ROWS_SHOWN], *grown[:_ROWS_SHOWN])]
    keys = [*history.series, *listed]
    return templates.get_template("dashboard.html").render(
        history=history,
        verdict=regressions.verdict_line(analyses),
        remarks=regressions.remarks(history, analyses),
        regressions=findings_of(analyses, Status.OPEN),
        analyses=sorted(analyses, key=lambda analysis: -_open_change(analysis)),
        failing=failing,
        grown=grown,
        rows_shown=_ROWS_SHOWN,
        configs=sorted({*history.outcomes, *(key.config for key in keys)} - {""}),
        models=sorted({key.benchmark for key in keys}),
        open_change=_open_change,
        findings_table=regressions.findings_table,
        charts=charts,
        words=wording,
        size_text=wording.size_text,
    )


def _open_change(analysis: Analysis) -> float:
    return sum(f.shift.change for f in analysis.findings if f.status is Status.OPEN)
