"""The summary of a benchmark run: the verdict, the figures, and exactly what was measured."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlassay.bench.baselines import Check, can_be_baseline
from mlassay.bench.comparison import Assessment, Change, Overall, overall
from mlassay.bench.layers import LayerResult, layer_results
from mlassay.bench.results import Benchmark, BenchmarkRun, hardware_of
from mlassay.records import Outcome, Record, SkipKind
from mlassay.report import layers, programs
from mlassay.report.accuracy import accuracy_table, render_accuracy
from mlassay.report.verdicts import Status, Verdict
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.text.markdown import Table

FEW = 25
"""Up to this many rows or sections fit on a screen, and are not folded."""
NOTABLE_SHOWN = 6
CHANGES_SHOWN = 5
"""Up to this many programs that changed without a regression have a section that is not folded."""
_KERNELS_SHOWN = 10
_WITHIN_BASELINE = "within baseline"
_UNSUITED = "not for this config"
_LOST = "with a figure missing"
_WRONG = "with wrong output"
_RED = ("failed", _LOST, "regressed")
_GOOD = (Assessment.IMPROVED, _WITHIN_BASELINE, Assessment.UNCHANGED)
_RESULTS = (
    *_RED,
    Change.NOISY,
    Assessment.MIXED,
    Assessment.UNTIMED,
    "no baseline",
    "not timed",
    _WRONG,
    "unchecked",
    *_GOOD,
    _UNSUITED,
)


def is_red(run: BenchmarkRun, checks: Sequence[Check]) -> bool:
    if run.incomplete is not None or run.as_test_results().tested_nothing:
        return True
    return any(_result(check) in _RED for check in checks)


def verdict_line(run: BenchmarkRun, checks: Sequence[Check]) -> str:
    counts = Counter(map(_result, checks))
    parts = [f"{counts[word]:,} {word}" for word in _RESULTS if counts[word]]
    start = "Unfinished run of " if run.incomplete else ""
    return f"{start}{wording.counted(len(checks), 'benchmark')}: {', '.join(parts) or 'none ran'}"


def verdict_of(run: BenchmarkRun, checks: Sequence[Check]) -> Verdict:
    status = Status.INCONCLUSIVE
    if is_red(run, checks):
        status = Status.RED
    elif (results := set(map(_result, checks)) - {_UNSUITED}) and results.issubset(_GOOD):
        status = Status.GREEN
    return Verdict(status=status, line=verdict_line(run, checks))


def render_benchmarks(run: BenchmarkRun, checks: Sequence[Check]) -> Iterator[str]:
    """Yield the Markdown sections, the most important first."""
    yield verdict_of(run, checks).heading
    if run.incomplete:
        yield md.code_block(run.incomplete)
    yield from map(md.text, _against_baselines(checks))
    yield from layers.render_layers(_layer_results(checks))
    for things, table, listed in _tables(checks):
        yield from notable_first(table, [_result(check) in _RED for check in listed], things)
    yield from render_accuracy([(check.benchmark.record, None) for check in checks])
    regressions: list[str] = []
    changes: list[str] = []
    failures = []
    for check in checks:
        record = check.benchmark.record
        parts = programs.details_markdown(check.program)
        if parts := [*parts, *programs.command_markdown(command_to_the_code(check))]:
            sections = regressions if check.assessment is Assessment.REGRESSED else changes
            sections.append("\n\n".join([f"### {md.text(record.label)}", *parts]))
        if not record.outcome.green:
            failures.append(folded_failure(record.label, record))
    yield from md.shortened(regressions, FEW, "code regressions")
    yield from md.shortened(failures, FEW, "failures")
    yield from md.shortened(changes, CHANGES_SHOWN, "changed, not regressed")
    if notices := wording.notices(run.as_test_results()):
        yield "\n".join(["### Warnings\n", *(f"- {md.text(line[:1000])}" for line in notices)])
    if reasons := wording.unchecked_reasons(run.as_test_results().records):
        yield "\n".join(["### Ran unchecked\n", *(f"- {md.text(x[:1000])}" for x in reasons)])
    yield from what_was_measured(run)


def command_to_the_code(check: Check) -> str:
    if check.assessment not in (Assessment.REGRESSED, Assessment.MIXED):
        return ""
    return programs.kernel_command(check.program, check.benchmark, None)


def overall_text(overall: Overall, new: str, old: str) -> str:
    effect = overall.effect
    ratio, low, high = (1 + change for change in (effect.change, effect.low, effect.high))
    ratios = [wording.number_text(max(x, 1e-9)) for x in (ratio, low, high)]
    which = "benchmarks"
    if overall.unchecked:
        which += " that ran unchecked on one side or both"
    return (
        f"{new} takes {ratios[0]} times as long as {old} (95% interval {ratios[1]} to "
        f"{ratios[2]}), as the geometric mean of {overall.count:,} {which}."
    )


def notable_first(table: Table, notable: Sequence[bool], things: str) -> list[str]:
    """Show a short table whole. Of a long one, show the first notable rows, and fold the rest."""
    if len(table.rows) <= FEW:
        return [table.markdown()]
    order = sorted(range(len(notable)), key=lambda row: not notable[row])
    table = replace(table, rows=[table.rows[row] for row in order])
    return table.shortened(min(sum(notable), NOTABLE_SHOWN), things)


def folded_failure(name: str, record: Record) -> str:
    title = f"{name}: {wording.headline(record)[:300]}"
    return md.folded(title, md.code_block(wording.failure_text(record)))


def what_was_measured(run: BenchmarkRun, side: str = "") -> Iterator[str]:
    yield f"### What was measured: {side}" if side else "### What was measured"
    yield _stacks(run).markdown()
    if runner := next((b.record.runner for b in run.benchmarks if b.record.runner), None):
        harness = wording.build_text(runner.harness_version, runner.harness_commit)
        when = f"{run.started:%Y-%m-%d %H:%M} UTC, {wording.seconds_text(run.seconds)}"
        yield md.text(f"mlassay {harness} on {runner.name} ({runner.system}), {when}.")
    details = [_details(b) for b in run.benchmarks if b.record.binary_sha256]
    yield from md.shortened(details, FEW, "programs, with their flags and commands")


def terminal_text(checks: Sequence[Check]) -> list[str]:
    """The most important comes last, where a terminal shows it."""
    parts = [table.aligned() for _, table, _ in _tables(checks)]
    if accuracy := accuracy_table([(check.benchmark.record, None) for check in checks]):
        parts.append(accuracy.aligned())
    return [*parts, *layers.terminal_text(_layer_results(checks)), *_against_baselines(checks)]


def _layer_results(checks: Sequence[Check]) -> list[LayerResult]:
    return layer_results((check.benchmark, None) for check in checks)


def _against_baselines(checks: Sequence[Check]) -> list[str]:
    means = overall([(check.time, check.benchmark.output_status) for check in checks])
    return [overall_text(mean, "This run", "its baselines") for mean in means]


def _tables(checks: Sequence[Check]) -> Iterator[tuple[str, Table, list[Check]]]:
    """Yield the table of times, if any case was to run, and that of the compiled programs."""
    if to_run := [check for check in checks if check.benchmark.record.run_requested]:
        header = ["Case", "Config", "Output", "Median, ms", "95% interval", "p95, ms", "Batch"]
        header += ["Inferences/s", "Peak memory", "Time against baseline"]
        yield "rows of times", Table(header, list(map(_time_row, to_run)), range(3, 9)), to_run
    columns = programs.FigureColumns([check.benchmark.record for check in checks])
    compiled = []
    for check in checks:
        record = check.benchmark.record
        if record.binary_bytes or not record.run_requested:
            compiled.append(check)
    if rows := [_program_row(check, columns) for check in compiled]:
        header = ["Case", "Config", *columns.header, "Against baseline"]
        yield "programs", Table(header, rows, range(2, len(header) - 1)), compiled


def kernel_times_text(benchmark: Benchmark) -> list[str]:
    if not (benchmark.kernels_ms and benchmark.latency):
        return []
    table = programs.times_table(benchmark, _KERNELS_SHOWN)
    return [f"{benchmark.record.label}: {programs.times_overview(benchmark)}", table.aligned()]


def _result(check: Check) -> str:
    """Return the one of `_RESULTS` under which the verdict line counts the benchmark."""
    if not check.benchmark.record.outcome.green:
        return "failed"
    if check.benchmark.record.skip_kind is SkipKind.UNSUITED:
        return _UNSUITED
    if check.program.lost:
        return _LOST
    if check.assessment is Assessment.REGRESSED:
        return "regressed"
    if not can_be_baseline(check.benchmark):
        return _WRONG if check.benchmark.samples_ms and check.benchmark.wrong else "not timed"
    if check.lacks_baseline:
        return "no baseline"
    if check.time and check.time.change is Change.NOISY:
        return Change.NOISY
    if check.benchmark.unchecked and check.assessment is not Assessment.MIXED:
        return "unchecked"
    return _WITHIN_BASELINE if check.assessment is Assessment.NO_WORSE else check.assessment


def _time_row(check: Check) -> list[str]:
    benchmark, record = check.benchmark, check.benchmark.record
    start = [record.name, record.config, wording.status_word(record)]
    if not (latency := benchmark.latency):
        why = record.reason if record.outcome is Outcome.SKIPPED else "no valid time"
        return [*start, *[""] * 6, why]
    memory = benchmark.peak_memory_bytes
    return [
        *start,
        wording.number_text(latency.median_ms),
        " to ".join(map(wording.number_text, latency.interval_ms or ())),
        wording.number_text(latency.p95_ms),
        str(benchmark.batch_size),
        wording.number_text(latency.inferences_per_second),
        wording.size_text(memory) if memory else "",
        _time_verdict(check),
    ]


def _time_verdict(check: Check) -> str:
    if check.benchmark.wrong:
        record = check.benchmark.record
        return f"not compared: {'output wrong' if record.failure else record.reason}"
    if check.time is None:
        if check.baseline and check.baseline.process_medians_ms:
            was = "unchecked" if check.baseline.unchecked else "verified"
            return f"not compared: the baseline is {was}"
        return "no baseline"
    change, effect = check.time.change, check.time.effect
    verdict = f"❌ {change}" if change is Change.SLOWER else change
    if effect is None:
        return verdict
    middle, low, high = map(wording.percent_text, (effect.change, effect.low, effect.high))
    return f"{verdict}: {middle} ({low} to {high})"


def _program_row(check: Check, columns: programs.FigureColumns) -> list[str]:
    record = check.benchmark.record
    if record.binary_bytes is None:
        blanks = [""] * len(columns.header)
        return [record.name, record.config, *blanks, wording.status_word(record)]
    return [record.name, record.config, *columns.cells(record), _program_verdict(check)]


def _program_verdict(check: Check) -> str:
    if check.baseline is None:
        return "no baseline" if can_be_baseline(check.benchmark) else "not compared"
    compiler = wording.build_text(check.baseline.compiler_version, check.baseline.compiler_commit)
    changes = programs.changes_text(check.program, check.assessment)
    verdict = f"{changes} since {compiler}" if changes else f"same figures as with {compiler}"
    return "; ".join([verdict, *programs.caveats(check.program, "the baseline")])


def _stacks(run: BenchmarkRun) -> Table:
    rows = []
    for config, record in {b.record.config: b.record for b in run.benchmarks}.items():
        stack, hardware = record.stack, hardware_of(record)
        runtime = "none: compiled only"
        if stack and hardware:
            runtime = wording.build_text(stack.runtime_version, stack.runtime_commit)
            if stack.driver:
                hardware += f" ({stack.driver})"
        rows.append([config, wording.compiler_text(record), runtime, hardware or ""])
    return Table(["Config", "Compiler", "Runtime", "Device"], rows)


def _details(benchmark: Benchmark) -> str:
    record = benchmark.record
    settings = [f"{name}={value}" for name, value in record.environment.items()]
    facts = {
        "Program": f"sha256 {record.binary_sha256}",
        "Compile flags": shlex.join(record.compile_flags),
        "Run flags": shlex.join(record.run_flags),
        "Environment": shlex.join(settings),
        "Timer": benchmark.timer,
        "Sampling": _sampling_text(benchmark) if benchmark.samples_ms else "",
        "Command": benchmark.command,
    }
    parts = [md.code_block("\n".join(f"{name}: {fact}" for name, fact in facts.items() if fact))]
    if benchmark.kernels_ms and benchmark.latency:
        parts.append(programs.times_table(benchmark, _KERNELS_SHOWN).markdown())
        parts.append(programs.times_overview(benchmark))
    return md.folded(record.label, "\n\n".join(parts))


def _sampling_text(benchmark: Benchmark) -> str:
    samples = sum(map(len, benchmark.samples_ms))
    until = "the interval was tight" if benchmark.precise else "the time budget ended"
    return f"{samples:,} samples from {len(benchmark.samples_ms)} processes, until {until}"
