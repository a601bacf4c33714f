"""The job summary: the verdict, a table of cases by configs, then everything else folded."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mlassay.bench.layers import LayerResult
from mlassay.metrics import METRICS
from mlassay.records import Extent, Outcome, Record, Results, SkipKind, Stage, Step
from mlassay.report.accuracy import render_accuracy
from mlassay.report.benchmarks import FEW, NOTABLE_SHOWN
from mlassay.report.layers import render_layers
from mlassay.report.programs import FigureColumns, time_cell
from mlassay.report.verdicts import Status, Verdict
from mlassay.text import markdown as md
from mlassay.text import wording

_MARKS = {
    Outcome.ERROR: "🛑",
    Outcome.FAILED: "❌",
    Outcome.TIMEOUT: "⏱️",
    Outcome.UNEXPECTED_PASS: "❗",
    Outcome.FLAKY: "⚠️",
    Outcome.EXPECTED_FAILURE: "🟡",
    Outcome.SKIPPED: "⏭️",
}
# Each size is tried in turn, until the summary fits: rows of a table, failures shown per cause.
_SIZES = ((200, 10), (100, 3), (50, 1), (10, 1), (3, 0))


def render_summary(results: Results, xfail_diff: str = "", limit: int = md.SUMMARY_LIMIT) -> str:
    for rows, examples in _SIZES:
        summary = "\n\n".join(_sections(results, xfail_diff, rows, examples)) + "\n"
        if len(summary.encode()) <= limit:
            return summary
    return f"{verdict_of(results).heading}\n"


def _sections(results: Results, xfail_diff: str, rows: int, examples: int) -> Iterator[str]:
    records = sorted(results.records, key=lambda record: (record.name, record.config))
    yield verdict_of(results).heading
    if results.incomplete:
        yield md.code_block(results.incomplete)
    if origins := wording.reuse_origins(records):
        yield _bullets(origins, min(rows, 25))
    yield from render_layers([LayerResult(record) for record in records if record.layer])
    if shared := [record for record in records if not record.own_config]:
        yield _grid(shared, rows)
    yield from _own_configs([record for record in records if record.own_config], rows)
    yield from render_accuracy([(record, None) for record in records])
    yield from _goldens(records, rows)
    if causes := wording.by_cause(records):
        yield "### Failures, by cause"
        yield from (_cause(line, group, rows, examples) for line, group in causes[:rows])
        yield from _more(len(causes) - rows, "causes")
    if xfail_diff:
        yield _xfail_update(xfail_diff, 5 * rows)
    if notices := wording.notices(results):
        yield "### Warnings"
        yield _bullets(notices, min(rows, 25))
    if reasons := wording.unchecked_reasons(records):
        yield "### Ran unchecked"
        yield _bullets(reasons, min(rows, 25))
    if records:
        yield from _reasons(records, rows)
        yield from _measurements(records, rows)
        yield from _phases(records, rows)
        yield _versions(results)


def verdict_of(results: Results) -> Verdict:
    status = Status.GREEN
    if not results.green:
        status = Status.RED
    elif all(record.outcome is Outcome.SKIPPED for record in results.records):
        status = Status.SKIPPED  # Nothing failed, and nothing was verified.
    elif results.idle_configs:
        status = Status.DOUBTFUL
    return Verdict(status=status, line=md.text(wording.verdict_line(results)))


def _xfail_update(diff: str, limit: int) -> str:
    lines = diff.splitlines()
    body = [
        "Apply it with `mlassay update-xfails RESULTS.json`, unless a failure is a regression.",
        md.code_block("\n".join(lines[:limit]), "diff"),
        *_more(len(lines) - limit, "lines"),
    ]
    return md.folded("Suggested XFAIL update", "\n\n".join(body))


def _grid(records: list[Record], limit: int) -> str:
    configs = sorted({record.config for record in records})
    cells = {(record.name, record.config): _cell(record) for record in records}
    red = {record.name for record in records if not record.outcome.green}
    # A case that none of the configs can take is only counted, so that it does not bury the rest.
    taken = {record.name for record in records if record.skip_kind is not SkipKind.UNSUITED}
    names = sorted({r.name for r in records}, key=lambda n: (n not in red, n not in taken, n))
    count = len(taken) if len(taken) <= limit else min(len(red), limit)
    rows = []
    for name in names[:count]:
        rows.append([name, *(cells.get((name, config), "") for config in configs)])
    if rest := set(names[count:]):
        row = [f"{len(rest):,} more cases" if count else f"{len(rest):,} cases"]
        for config in configs:
            row.append(wording.tally(r for r in records if r.config == config and r.name in rest))
        rows.append(row)
    table = md.Table(["Case", *configs], rows)
    if len(rows) > FEW and any(record.layer for record in records):
        return "\n\n".join(table.shortened(min(len(red), NOTABLE_SHOWN), "rows"))
    return table.markdown()


def _own_configs(records: list[Record], limit: int) -> Iterator[str]:
    """Each of these tests has one config, so a grid of them would be nearly all blank."""
    records = sorted(records, key=lambda r: (r.outcome.green, r.outcome is Outcome.SKIPPED))
    if rows := [[r.name, r.config, _cell(r)] for r in records]:
        yield md.Table(["Case", "Its own config", "Result"], rows[:limit]).markdown()
        yield from _more(len(rows) - limit, "tests")


def _goldens(records: list[Record], limit: int) -> Iterator[str]:
    by_name = {metric.name: metric for metric in METRICS}
    checks = []
    for record in records:
        checks += [(record, check) for check in record.goldens]
    rows = []
    for record, check in sorted(checks, key=lambda pair: pair[1].passes):
        metric, figures = by_name[check.metric], (check.value, check.golden, check.limit)
        # A size is given to the byte, since it is copied into the test's file.
        texts = [wording.ms_text(x) if metric.sampled else f"{x:,.0f}" for x in figures]
        mark = "✅" if check.passes else _MARKS[Outcome.FAILED]
        rows.append([record.label, f"{mark} {metric.label}", *texts])
    if rows:
        yield "### Golden values"
        header = ["Test", "Figure", "Measured", "Golden", "Limit"]
        yield md.Table(header, rows[:limit], range(2, 5)).markdown()
        yield from _more(len(rows) - limit, "figures")


def _cell(record: Record) -> str:
    passed = "✅" if record.extent is Extent.VERIFIED else "☑️"
    reused = " (reused)" if record.reused_from else ""
    return f"{_MARKS.get(record.outcome, passed)} {wording.status_word(record)}{reused}"


def _cause(line: str, group: list[Record], rows: int, examples: int) -> str:
    parts = [
        f"**{md.text(record.label)}**\n\n{md.code_block(wording.failure_text(record))}"
        for record in group[:examples]
    ]
    if others := group[examples:]:
        if examples:
            parts.append("Also:")
        parts.append(_bullets([record.label for record in others], rows))
    count = wording.counted(len(group), "test")
    return md.folded(f"{count}: {line[:300]}", "\n\n".join(parts))


def _reasons(records: list[Record], limit: int) -> Iterator[str]:
    titles = {Outcome.EXPECTED_FAILURE: "Expected failures", Outcome.SKIPPED: "Skipped"}
    for outcome, title in titles.items():
        if group := [record for record in records if record.outcome is outcome]:
            counts = Counter(record.reason for record in group)
            first = {record.reason: record for record in reversed(group)}
            rows = [
                [f"{count:,}", reason, first[reason].label]
                for reason, count in counts.most_common(limit)
            ]
            body = [
                md.Table(["Tests", "Reason", "For example"], rows, right=[0]).markdown(),
                *_more(len(counts) - limit, "reasons"),
            ]
            yield md.folded(f"{title} ({len(group):,})", "\n\n".join(body))


def _measurements(records: list[Record], limit: int) -> Iterator[str]:
    compiled = [record for record in records if record.binary_bytes is not None]
    if not compiled:
        return
    columns = FigureColumns(compiled, with_run=True)
    rows = []
    for record in compiled[:limit]:
        errors = [output.relative_l2 for output in record.outputs if output.relative_l2 is not None]
        error = f"{max(errors):.1e}" if errors else ""
        rows.append([record.name, record.config, *columns.cells(record), error])
    header = ["Case", "Config", *columns.header, "Relative L2 error"]
    table = md.Table(header, rows, range(2, len(header)))
    body = [table.markdown(), *_more(len(compiled) - limit, "tests")]
    yield md.folded("Times, dispatch counts, sizes and errors", "\n\n".join(body))


def _phases(records: list[Record], limit: int) -> Iterator[str]:
    """Show where the time and memory of each quantizing test went, the slowest test first."""
    waiting = list(filter(_quantizes, records))
    waiting.sort(key=lambda record: -sum(step.seconds for step in record.steps))
    rows: list[list[str]] = []
    while waiting and len(rows) < limit:
        record = waiting.pop(0)
        phases = [["", "", *_phase_cells(step, record)] for step in record.steps if step.device]
        phases[0][:2] = record.name, record.config
        rows += phases
    if not rows:
        return
    header = ["Case", "Config", "Stage", "Phase", "Device", "Time", "Peak host memory"]
    body = [md.Table(header, rows, right=[5, 6]).markdown()]
    if waiting:
        body.append(f"This leaves out {wording.counted(len(waiting), 'quicker test')}.")
    yield md.folded("Calibrating, quantizing, compiling and loading", "\n\n".join(body))


def _quantizes(record: Record) -> bool:
    return any(step.stage is Stage.QUANTIZE and step.device for step in record.steps)


def _phase_cells(step: Step, record: Record) -> list[str]:
    device = str(step.device)
    if step.device == "GPU" and record.stack and record.stack.device:
        device = record.stack.device
    memory = wording.size_text(step.peak_memory_bytes) if step.peak_memory_bytes else ""
    return [step.stage, step.name, device, time_cell([step]), memory]


def _versions(results: Results) -> str:
    rows = []
    # Merged results may hold several compilers for one config.
    builds = {(r.config, wording.compiler_text(r)): r for r in results.records if r.stack}
    for (config, compiler), record in sorted(builds.items()):
        stack = record.stack
        assert stack is not None
        cells = [
            config,
            compiler,
            f"{stack.device} ({stack.driver})" if stack.device else "none: compiled only",
            record.runner.name if record.runner else "",
        ]
        rows.append(cells)
    parts = [md.Table(["Config", "Compiler", "Device", "Runner"], rows).markdown()]
    if runner := next((record.runner for record in results.records if record.runner), None):
        harness = wording.build_text(runner.harness_version, runner.harness_commit)
        when = f"{results.started:%Y-%m-%d %H:%M} UTC"
        parts.append(
            md.text(f"mlassay {harness}, {when}, {wording.seconds_text(results.seconds)}.")
        )
    return md.folded("Versions and devices", "\n\n".join(parts))


def _bullets(lines: Sequence[str], limit: int) -> str:
    items = "\n".join(f"- {md.text(line[:1000])}" for line in lines[:limit])
    return "\n\n".join([items, *_more(len(lines) - limit, "lines")])


def _more(count: int, things: str) -> list[str]:
    return [f"{count:,} more {things} are left out here."] if count > 0 else []
