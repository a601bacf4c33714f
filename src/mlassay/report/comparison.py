"""The comment that a pull request gets: a verdict, a table of rates, and what lies behind them."""

import math
from collections import Counter
from collections.abc import Iterator

from mlassay.bench.comparison import (
    Assessment,
    Change,
    ComparedBenchmark,
    Gap,
    RunComparison,
    kernel_changes,
)
from mlassay.bench.layers import layer_results
from mlassay.bench.results import Benchmark, BenchmarkRun, OutputStatus, hardware_of, host_of
from mlassay.report import layers, programs
from mlassay.report.accuracy import render_accuracy
from mlassay.report.benchmarks import (
    CHANGES_SHOWN,
    FEW,
    folded_failure,
    notable_first,
    overall_text,
)
from mlassay.report.verdicts import Status, Verdict
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.text.markdown import Table

_KERNELS_SHOWN = 5
_HEADER = ("Test", "Batch", "Rate new", "Rate old", "Diff", "95% interval", "Compare")
# In the order in which the verdict line counts them.
_MARKS: dict[Change | Gap, str] = {
    Gap.FAILED: "❌",
    Change.SLOWER: "🔴",
    Gap.MISSING: "⚠️",
    Gap.UNLIKE: "⚠️",
    Change.NOISY: "❔",
    Change.OTHER_HARDWARE: "⚪",
    Gap.UNTIMED: "⚪",
    Gap.ADDED: "🆕",
    Change.FASTER: "🔆",
    Change.SAME: "✅",
    Change.IDENTICAL: "✅",
    Gap.COMPILED: "⚙️",
}
_INCONCLUSIVE = (Gap.MISSING, Gap.UNLIKE, Change.NOISY, Change.OTHER_HARDWARE)
_UNSETTLED = (Assessment.MIXED, Assessment.UNTIMED)


def verdict_of(comparison: RunComparison) -> Verdict:
    counts = Counter(row.verdict for row in comparison.rows)
    assessed = {row.assessment for row in comparison.rows}
    if comparison.new.incomplete:
        status, start = Status.RED, "The new run is unfinished"
    elif comparison.red:
        regressed = any(row.program and row.program.regressions for row in comparison.rows)
        status = Status.RED
        start = "Regression" if counts[Change.SLOWER] or regressed else "Failure"
        if counts[Change.SLOWER] and _is_other_stack(comparison):
            start = "Slower than the other stack"
    elif not comparison.compared:
        status, start = Status.INCONCLUSIVE, "Nothing was compared"
    elif any(counts[verdict] for verdict in _INCONCLUSIVE) or comparison.lost_old_times:
        status, start = Status.DOUBTFUL, "Inconclusive"
    else:
        gravest = next(word for word in Assessment if word in assessed)
        status = Status.INCONCLUSIVE if gravest in _UNSETTLED else Status.GREEN
        start = "No regression" if _is_other_stack(comparison) else gravest.capitalize()
    parts = [f"{counts[verdict]:,} {verdict}" for verdict in _MARKS if counts[verdict]]
    for word in (*_UNSETTLED, Assessment.IMPROVED):
        # A row's time may have said as much already.
        rows = [row for row in comparison.rows if row.assessment is word]
        if any(word is Assessment.MIXED or not row.judgement for row in rows):
            parts[-1] += f"; {len(rows):,} {word}"
    if worse := comparison.worse_programs:
        parts[-1] += f"; {len(worse):,} of {len(comparison.rows):,} with a code regression"
    if lost := comparison.lost_old_times:
        parts[-1] += f"; the old run failed or stopped before it timed {len(lost):,}"
    return Verdict(status=status, line=f"{start}: {', '.join(parts) or 'no rows'}")


def render_comparison(comparison: RunComparison) -> Iterator[str]:
    """Yield the Markdown sections, the most important first."""
    rows = comparison.rows
    yield verdict_of(comparison).heading
    sides = _names_of_sides(comparison)
    for overall in comparison.overall:
        yield md.text(overall_text(overall, *sides))
    pairs = [(row.new, row.old) for row in rows if row.new]
    about_layers = list(layers.render_layers(layer_results(pairs), sides[1]))
    yield from about_layers
    if timed := [row for row in rows if row.verdict is not Gap.COMPILED]:
        if about_layers:
            yield "### Rates"
        yield from _rates(timed, comparison, is_second_table=bool(about_layers))
    if any(row.effect for row in rows):
        yield _method(comparison)
    yield from render_accuracy([(new.record, old.record if old else None) for new, old in pairs])
    if compiled := [row for row in rows if row.program]:
        if any(new.record.precision for new, _ in pairs):
            yield "### Programs"
        worse = [row.program is not None and row.program.red for row in compiled]
        yield from notable_first(_programs(compiled), worse, "programs")
    runs = [_side("new", comparison.new), _side("old", comparison.old)]
    header = ["Run", "Compiler", "Commit tested", "Config", "Hardware", "Runner", "Started"]
    commit = header.index("Commit tested")
    if runs[0][commit] == runs[1][commit]:  # It is the workflow's, and would pass for the base's.
        runs[0][commit] = runs[1][commit] = ""
    yield Table(header, runs).without_empty_columns().markdown()
    if (new := _runners(comparison.new)) != (old := _runners(comparison.old)):
        yield md.text(
            f"The new run was on {new}, and the old on {old}. Two runners can differ in speed "
            "even if their hardware is alike."
        )
    failures = []
    for row in rows:
        if row.new and row.verdict is Gap.FAILED:
            failures.append(folded_failure(row.name, row.new.record))
    if failures:
        yield from ["### Accuracy and other failures", *md.shortened(failures, FEW, "failures")]
    red = [_causes(row) for row in rows if row.assessment is Assessment.REGRESSED]
    yield from md.shortened([*filter(None, red)], FEW, "red rows, with their kernels and passes")
    others = [_causes(row) for row in rows if row.assessment is not Assessment.REGRESSED]
    yield from md.shortened([*filter(None, others)], CHANGES_SHOWN, "changed, not regressed")


def _names_of_sides(comparison: RunComparison) -> tuple[str, str]:
    """Name the new side and the old, by their configs if those tell them apart."""
    runs = comparison.new, comparison.old
    new, old = ({benchmark.record.config for benchmark in run.benchmarks} for run in runs)
    if len(new) == len(old) == 1 and new != old:
        return new.pop(), old.pop()
    return "The new run", "the old run"


def _is_other_stack(comparison: RunComparison) -> bool:
    new, old = (
        {benchmark.record.stack.backend for benchmark in run.benchmarks if benchmark.record.stack}
        for run in (comparison.new, comparison.old)
    )
    return bool(new and old) and new.isdisjoint(old)


def _rates(
    rows: list[ComparedBenchmark], comparison: RunComparison, *, is_second_table: bool
) -> list[str]:
    """Beside another stack, most layers are slower or faster, and their own table says how much."""
    if len(rows) > FEW:
        rows = sorted(rows, key=lambda row: -row.effect.change if row.effect else -math.inf)
    notable: list[Change | Gap] = [Gap.FAILED, Gap.MISSING, Gap.UNLIKE]
    if not (is_second_table and _is_other_stack(comparison)):
        notable.append(Change.SLOWER)
    table = Table(_HEADER, list(map(_cells, rows)), range(1, 6))
    return notable_first(table, [row.verdict in notable for row in rows], "rows of rates")


def _cells(row: ComparedBenchmark) -> list[str]:
    batches = dict.fromkeys(str(side.batch_size) for side in (row.new, row.old) if side)
    new, old = _rate(row.new), _rate(row.old)
    diff = interval = ""
    if new and old and (effect := row.effect):
        diff = wording.percent_text(new / old - 1)
        interval = f"{_rate_change(effect.high)} to {_rate_change(effect.low)}"
    rates = [wording.number_text(rate) if rate else "" for rate in (new, old)]
    return [row.name, ", was ".join(batches), *rates, diff, interval, _verdict(row)]


def _rate(benchmark: Benchmark | None) -> float | None:
    """Rounded as it is printed, so that Diff is what a reader works out from the two."""
    if not (benchmark and (latency := benchmark.latency)):
        return None
    rate = latency.inferences_per_second
    return round(rate) if rate >= 1000 else float(f"{rate:.4g}")


def _rate_change(time_change: float) -> str:
    if 1 + time_change < 1e-3:  # The end of an interval from three noisy processes.
        return "over 1,000 times"
    return wording.percent_text(1 / (1 + time_change) - 1)


def _verdict(row: ComparedBenchmark) -> str:
    text, new = str(row.verdict), row.new
    if new and row.verdict is Gap.FAILED:
        text = wording.status_word(new.record)
        if row.old and not row.old.record.outcome.green:
            text += ", and failed before"
        if new.wrong and new.samples_ms:
            text += " (output wrong)"
    elif new and not new.samples_ms:
        text += f" ({wording.status_word(new.record)})"
    elif row.old and not row.old.samples_ms and row.verdict is Gap.ADDED:
        text += f" (was {wording.status_word(row.old.record)})"
    elif new and row.old and row.verdict is Gap.UNLIKE:
        text += f" (output {new.output_status}, was {row.old.output_status})"
    elif new and new.output_status is not OutputStatus.VERIFIED:
        text += f" (output {new.output_status})"
    elif row.old and row.old.unchecked:
        text += " (the old output was unchecked)"
    return f"{_MARKS[row.verdict]} {text}"


def _programs(rows: list[ComparedBenchmark]) -> Table:
    """Show each figure of the compiled programs, with the old one where that differs."""
    records = []
    for row in rows:
        records += [side.record for side in (row.new, row.old) if side]
    columns = programs.FigureColumns(records)
    header = ["Program", "Compare", *columns.header]
    return Table(header, [_program_row(row, columns) for row in rows], range(2, len(header)))


def _program_row(row: ComparedBenchmark, columns: programs.FigureColumns) -> list[str]:
    assert row.program
    assert row.new
    assert row.old
    assert row.assessment
    cells = []
    for new, old in zip(columns.cells(row.new.record), columns.cells(row.old.record), strict=True):
        cells.append(f"{new}, was {old}" if new and old and new != old else new)
    changes = programs.changes_text(row.program, row.assessment) or "same figures"
    return [row.name, "; ".join([changes, *programs.caveats(row.program, "old run")]), *cells]


def _method(comparison: RunComparison) -> str:
    paired = any(
        row.old and row.new and row.old.pairing and row.old.pairing == row.new.pairing
        for row in comparison.rows
    )
    how = "The two sides ran apart, so a change in the machine would show as a change in rate."
    if paired:
        how = "The two sides took turns in one run."
    return (
        "Rates are median inferences per second, and Diff is their difference. The interval and "
        "the verdict come from all processes. A row is slower or faster if its time changed by at "
        f"least {100 * comparison.rules.threshold:g}%, and significantly for this many rows. {how}"
    )


def _side(name: str, run: BenchmarkRun) -> list[str]:
    records = [benchmark.record for benchmark in run.benchmarks]
    commits = [record.runner.tested_commit for record in records if record.runner]
    columns = [
        [wording.compiler_text(record) for record in records],
        [commit[:10] for commit in commits if commit],
        [record.config for record in records],
        list(filter(None, (hardware_of(record) or host_of(record) for record in records))),
        [_runners(run)],
    ]
    started = f"{run.started:%Y-%m-%d %H:%M} UTC"
    if run.incomplete:
        started += " (unfinished)"
    return [name, *("; ".join(dict.fromkeys(column)) for column in columns), started]


def _runners(run: BenchmarkRun) -> str:
    return "; ".join(sorted({b.record.runner.name for b in run.benchmarks if b.record.runner}))


def _causes(row: ComparedBenchmark) -> str:
    """Name the kernels and passes behind a row's verdict."""
    parts = programs.details_markdown(row.program) if row.program else []
    is_slower, changes = row.verdict is Change.SLOWER, []
    if row.old and row.new and row.judgement:
        changes = kernel_changes(row.old, row.new, only_changed=not is_slower)[:_KERNELS_SHOWN]
    if changes:
        parts.append(programs.time_changes_table(changes).markdown())
    if row.program and row.new and (row.program.losses or is_slower):
        slowed = next((x.name for x in changes if is_slower and x.added_ms > 0), "")
        command = programs.kernel_command(row.program, row.new, row.old, slowed)
        parts += programs.command_markdown(command)
    return "\n\n".join([f"### {md.text(row.name)}", *parts]) if parts else ""
