"""The phrases that the terminal and the job summary share."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from mlassay.metrics import Metric, MetricChange, Unit, program_metrics
from mlassay.records import Extent, FailureKind, Outcome, Record, Results, Stage

_PLURALS = {
    Outcome.ERROR: "errors",
    Outcome.TIMEOUT: "timeouts",
    Outcome.UNEXPECTED_PASS: "unexpected passes",
    Outcome.EXPECTED_FAILURE: "expected failures",
}
_EXTENTS = {
    Extent.VERIFIED: "verified",
    Extent.RAN_UNCHECKED: "ran unchecked",
    Extent.COMPILED: "compiled only",
}


def tally(records: Iterable[Record]) -> str:
    """Count the outcomes, saying how far the passes went."""
    records = list(records)
    outcomes = Counter(record.outcome for record in records)
    extents = Counter(record.extent for record in records if record.outcome is Outcome.PASSED)
    parts = []
    for outcome in filter(outcomes.get, Outcome):
        count = outcomes[outcome]
        part = f"{count:,} {outcome if count == 1 else _PLURALS.get(outcome, outcome)}"
        if outcome is Outcome.PASSED:
            how_far = [f"{extents[key]:,} {word}" for key, word in _EXTENTS.items() if extents[key]]
            part += f" ({', '.join(how_far)})"
        elif verified := sum(r.outcome is outcome and _failed_yet_verified(r) for r in records):
            part += f" ({verified:,} with verified numbers)"
        parts.append(part)
    return ", ".join(parts) or "no tests ran"


def verdict_line(results: Results) -> str:
    unfinished = "Unfinished run: " if results.incomplete and results.records else ""
    line = f"{unfinished}{tally(results.records)}"
    if idle := results.idle_configs:
        line += f"; nothing was tested under {', '.join(idle)}"
    elif results.tested_nothing:
        line += "; nothing was tested"
    return line


def status_word(record: Record) -> str:
    if record.outcome is Outcome.PASSED:
        return _EXTENTS[record.extent]
    if record.failure and record.failure.kind is FailureKind.GOLDEN:
        return record.failure.cause
    if record.failure and record.outcome is not Outcome.ERROR:
        numbers = ", numbers verified" if _failed_yet_verified(record) else ""
        return f"{record.outcome} at {record.failure.stage}{numbers}"
    return record.outcome


def _failed_yet_verified(record: Record) -> bool:
    """A back end worked round the failure, as by running a program that it could not load."""
    return record.failure is not None and record.extent is Extent.VERIFIED


def headline(record: Record) -> str:
    """Say in a line what went wrong. Tests with the same line have the same cause."""
    if record.failure and record.failure.kind is FailureKind.GOLDEN:
        return record.failure.cause  # No stage has failed.
    if failure := record.failure:
        word = "error" if record.outcome is Outcome.ERROR else "failed"
        return f"{failure.stage} {word}: {failure.cause}"
    return record.outcome


def failure_text(record: Record) -> str:
    failure = record.failure
    if failure is None:
        return f"{record.outcome}: {record.reason}"
    tries = len(record.retried_failures) + 1
    parts = [
        headline(record),
        failure.details,
        record.reason[:1].upper() + record.reason[1:],
        f"It failed on all {tries} tries." if tries > 1 else "",
        "\n  ".join(["Images:", *record.images]) if record.images else "",
        f"To repeat it:\n  {failure.command}" if failure.command else "",
        f"To triage it:\n  {record.triage_command}" if record.triage_command else "",
    ]
    return "\n\n".join(filter(None, parts))


def by_cause(records: Iterable[Record]) -> list[tuple[str, list[Record]]]:
    """Group the red tests by their headline, the largest group first."""
    groups = defaultdict(list)
    for record in records:
        if not record.outcome.green:
            groups[headline(record)].append(record)
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))


def notices(results: Results) -> list[str]:
    """List what is green but must be seen: warnings, passes on a retry, intermittent failures."""
    lines = list(results.warnings)
    for record in results.records:
        label = record.label
        lines += [f"{label}: {warning}" for warning in record.warnings]
        if record.outcome is Outcome.FLAKY:
            first = record.retried_failures[0]
            lines.append(f"{label}: flaky; passed on a retry after {first.stage}: {first.cause}")
        if record.outcome.green and "(intermittent)" in record.reason:
            lines.append(f"{label}: {record.reason}")
    return lines


def skip_reasons(records: Iterable[Record]) -> list[str]:
    reasons = Counter(record.reason for record in records if record.outcome is Outcome.SKIPPED)
    return [f"{reason} ({count:,})" for reason, count in reasons.most_common()]


def size_text(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB")):
        if count >= unit:
            return f"{count / unit:.2f} {name}"
    return f"{count / 1024:.1f} KiB"


def seconds_text(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s"


def number_text(value: float) -> str:
    """Four significant digits, without an exponent."""
    if value >= 999.95:
        return f"{value:,.0f}"
    exponent = int(f"{value:.3e}".partition("e")[2])
    return f"{value:.{3 - exponent}f}"


def ms_text(ms: float) -> str:
    return f"{number_text(ms)} ms"


def percent_text(change: float) -> str:
    return f"{change:+z,.1%}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def build_text(version: str | None, commit: str | None) -> str:
    return f"{version or 'local build'}{f' ({commit[:10]})' if commit else ''}"


def compiler_text(record: Record) -> str:
    if not (stack := record.stack):
        return "unknown"
    return f"{stack.backend} {build_text(stack.compiler_version, stack.compiler_commit)}"


def figure_text(metric: Metric, value: float | None) -> str:
    if value is None:
        return ""
    if metric.unit is Unit.BYTES:
        return size_text(round(value))
    if metric.unit is Unit.MILLISECONDS:
        return ms_text(value)
    if metric.unit is Unit.SECONDS:
        return seconds_text(value)
    return f"{value:,.0f}"


def change_text(change: MetricChange) -> str:
    """A count changes by a number, and anything else by a share: "dispatches +1", "size +2.0%"."""
    if change.metric.unit is Unit.COUNT or not change.old:
        return f"{change.metric.label} {change.new - change.old:+,.0f}"
    return f"{change.metric.label} {percent_text(change.new / change.old - 1)}"


def metrics_of(records: Iterable[Record]) -> list[Metric]:
    """Return the metrics that any of the records has, as the columns of a table."""
    names = {name for record in records for name in record.figures}
    return [metric for metric in program_metrics() if metric.name in names]


def building_stages(records: Iterable[Record]) -> list[Stage]:
    """Return the stages that built the records' programs, as the columns of a table."""
    quantized = any(step.stage is Stage.QUANTIZE for record in records for step in record.steps)
    return [Stage.QUANTIZE, Stage.COMPILE] if quantized else [Stage.COMPILE]


def stage_cells(record: Record, stages: Iterable[Stage]) -> list[str]:
    """Return the time that each stage took. A cached one shows the time that it took then."""
    cells = []
    for stage in stages:
        steps = [step for step in record.steps if step.stage is stage]
        cached = " (cached)" if any(step.cached for step in steps) else ""
        cells.append(seconds_text(sum(step.seconds for step in steps)) + cached if steps else "")
    return cells


def figure_cells(record: Record, metrics: Iterable[Metric]) -> list[str]:
    return [figure_text(metric, record.figures.get(metric.name)) for metric in metrics]
