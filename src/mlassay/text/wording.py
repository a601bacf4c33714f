"""Numbers and records in plain text, for messages, the terminal and summaries alike."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from mlassay.metrics import Metric, MetricChange, Unit
from mlassay.records import NO_REFERENCE, EarlierRun, Extent, FailureKind, Outcome, Record, Results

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
    for outcome in Outcome:
        if not (count := outcomes[outcome]):
            continue
        word = outcome if count == 1 else _PLURALS.get(outcome, outcome)
        part = f"{count:,} {word}"
        if outcome is Outcome.PASSED:
            how_far = [f"{extents[key]:,} {name}" for key, name in _EXTENTS.items() if extents[key]]
            part += f" ({', '.join(how_far)})"
        elif verified := sum(r.outcome is outcome and _failed_yet_verified(r) for r in records):
            part += f" ({verified:,} with verified numbers)"
        parts.append(part)
    return ", ".join(parts) or "no tests ran"


def verdict_line(results: Results) -> str:
    line = tally(results.records)
    if results.incomplete and results.records:
        line = f"Unfinished run: {line}"
    if reused := sum(record.reused_from is not None for record in results.records):
        line += f"; {reused:,} reused"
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
        when = " on the second call" if failure.second_call else ""
        return f"{failure.stage} {word}{when}: {failure.cause}"
    return record.outcome


def failure_text(record: Record) -> str:
    failure = record.failure
    if failure is None:
        return f"{record.outcome}: {record.reason}"
    parts = [headline(record), failure.details, record.reason[:1].upper() + record.reason[1:]]
    if record.retried_failures:
        parts.append(f"It failed on all {len(record.retried_failures) + 1} tries.")
    if record.reused_from:
        parts.append(f"It did not run again: this result is from {_run_text(record.reused_from)}")
    if record.images:
        parts.append("\n  ".join(["Images:", *record.images]))
    if failure.command:
        parts.append(f"To repeat it:\n  {failure.command}")
    if record.triage_command:
        parts.append(f"To triage it:\n  {record.triage_command}")
    return "\n\n".join(filter(None, parts))


def by_cause(records: Iterable[Record]) -> list[tuple[str, list[Record]]]:
    """Group the red tests by their headline, the largest group first."""
    groups = defaultdict(list)
    for record in records:
        if not record.outcome.green:
            groups[headline(record)].append(record)
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))


def unchecked_text(record: Record) -> str:
    return "; ".join(record.unchecked) or NO_REFERENCE


def unchecked_reasons(records: Iterable[Record]) -> list[str]:
    """Say why tests ran unchecked, in one line for each reason."""
    groups = defaultdict(list)
    for record in records:
        if record.extent is Extent.RAN_UNCHECKED:
            groups[unchecked_text(record)].append(record.label)
    lines = []
    for reason, (first, *others) in groups.items():
        more = f" and {len(others):,} more" if others else ""
        lines.append(f"{first}{more}: {reason}")
    return lines


def notices(results: Results) -> list[str]:
    """List what is green but must be seen: warnings, passes on a retry, intermittent failures."""
    lines = list(results.warnings)
    for record in results.records:
        label = record.label
        lines += [f"{label}: {warning}" for warning in record.warnings]
        if record.outcome is Outcome.FLAKY:
            first = record.retried_failures[0]
            lines.append(f"{label}: flaky; passed on a retry after {first.stage}: {first.cause}")
        if record.intermittent:
            lines.append(f"{label}: {record.reason}")
    return lines


def reuse_origins(records: Iterable[Record]) -> list[str]:
    runs = Counter(_run_text(record.reused_from) for record in records if record.reused_from)
    return [f"{counted(count, 'result')} reused from {run}" for run, count in runs.most_common()]


def _run_text(run: EarlierRun) -> str:
    text = f"the run of {run.started:%Y-%m-%d %H:%M} UTC on {run.runner}"
    if run.tested_commit:
        text += f", at commit {run.tested_commit[:10]}"
    return f"{text}: {run.job_url}" if run.job_url else text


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
    version = version or "local build"
    return f"{version} ({commit[:10]})" if commit else version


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
    if metric.unit is Unit.PERCENT:
        return f"{value:.4g}%"
    if metric.unit is Unit.DECIBELS:
        return f"{value:.1f} dB"
    if metric.unit is Unit.SIMILARITY:
        return f"{value:.5f}"
    return f"{value:,.0f}"


def change_text(change: MetricChange) -> str:
    """A count changes by a number, and anything else by a share: "dispatches +1", "size +2.0%"."""
    if change.metric.unit is Unit.COUNT or not change.old:
        return f"{change.metric.label} {change.new - change.old:+,.0f}"
    return f"{change.metric.label} {percent_text(change.new / change.old - 1)}"
