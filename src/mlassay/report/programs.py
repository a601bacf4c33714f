"""What benchmark reports say about one compiled program: its changes, and its kernels' times."""

from collections.abc import Iterator, Sequence

from mlassay.bench.programs import KernelRise, ProgramComparison, Regression
from mlassay.bench.results import Benchmark
from mlassay.metrics import SIZE, SIZE_WITH_WEIGHTS, WITHOUT_MATRIX_CORES, Metric
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.text.markdown import Table

_MOST_NAMED = 10


def changes_text(comparison: ProgramComparison) -> str:
    """Say in a line what changed, or return "" if nothing did."""
    moved = {change.metric: change for change in comparison.changes}
    if SIZE in moved:  # Otherwise the same change would be told twice.
        moved.pop(SIZE_WITH_WEIGHTS, None)
    parts = [f"no figure for {_labels(comparison.lost)}"] if comparison.lost else []
    parts += map(wording.change_text, moved.values())
    hidden = [r.change.metric for r in comparison.regressions if not r.change.worsened]
    parts += [f"a kernel newly counts in {metric.label}" for metric in hidden]
    return f"{'❌ ' if comparison.red else ''}{', '.join(parts)}"


def caveats(comparison: ProgramComparison, old_side: str) -> list[str]:
    """Say what was not judged."""
    notes = []
    if comparison.cost_unjudged:
        notes.append(f"compile cost not judged ({comparison.cost_unjudged})")
    if comparison.lacking:
        notes.append(f"{old_side} lacks {_labels(comparison.lacking)}")
    return notes


def regressions_markdown(comparison: ProgramComparison) -> list[str]:
    """Show the first regression's table, and fold the others."""
    parts: list[str] = []
    for sentence, table in _explained(comparison):
        if table is None:
            parts.append(md.text(sentence))
        elif parts:
            parts.append(md.folded(sentence, table.markdown()))
        else:
            parts += [md.text(sentence), table.markdown()]
    return parts


def regressions_text(comparison: ProgramComparison) -> list[str]:
    return [
        f"{sentence}\n{table.aligned()}" if table else sentence
        for sentence, table in _explained(comparison)
    ]


def _explained(comparison: ProgramComparison) -> Iterator[tuple[str, Table | None]]:
    """For each regression, yield a sentence, and a table of the kernels or passes behind it.

    Spills and the like come first: they are often the cause of a change in size.
    """
    for regression in sorted(comparison.regressions, key=lambda r: not r.change.metric.per_kernel):
        change = regression.change
        old, new = (wording.figure_text(change.metric, x) for x in (change.old, change.new))
        sentence = f"{change.metric.title}: {new}, and {old} before."
        if (count := len(regression.kernels or regression.passes)) > _MOST_NAMED:
            sentence += f" These are the {_MOST_NAMED} largest of {count:,} rises."
        yield sentence, _behind(regression)


def kernel_rise_table(metric: Metric, rises: Sequence[KernelRise]) -> Table:
    def cells(rise: KernelRise) -> list[str]:
        old, new = (wording.figure_text(metric, part) for part in (rise.old, rise.new))
        if metric is WITHOUT_MATRIX_CORES:
            old, new = "on matrix cores", "no matrix instructions"
        return [rise.pair.kernel.name, new, old if rise.pair.old else "no such kernel"]

    return Table(["Kernel", "New", "Old"], list(map(cells, rises[:_MOST_NAMED])), (1, 2))


def _behind(regression: Regression) -> Table | None:
    if regression.kernels:
        return kernel_rise_table(regression.change.metric, regression.kernels)
    rows = [
        [
            rise.name,
            *(wording.seconds_text(s) if s else "" for s in (rise.new_seconds, rise.old_seconds)),
        ]
        for rise in regression.passes[:_MOST_NAMED]
    ]
    return Table(["Pass that grew", "New", "Old"], rows, (1, 2)) if rows else None


def times_table(benchmark: Benchmark, limit: int | None = None) -> Table:
    """List the kernels, the slowest first. A share is of the model's measured time."""
    assert benchmark.latency is not None
    kernels = {kernel.name: kernel for kernel in benchmark.record.kernels}
    header = ["Slowest kernels", "Time", "Share", "Launches", "TFLOP/s"]
    rows = []
    for name, ms in sorted(benchmark.kernels_ms.items(), key=lambda kernel: -kernel[1])[:limit]:
        launches = rate = ""
        if kernel := kernels.get(name):
            launches = f"{kernel.launches:,}"
            if kernel.flops and kernel.launches and ms:
                rate = wording.number_text(kernel.flops * kernel.launches / ms / 1e9)
        share = f"{ms / benchmark.latency.median_ms:.1%}"
        rows.append([name, wording.ms_text(ms), share, launches, rate])
    return Table(header, rows, range(1, len(header))).without_empty_columns()


def times_overview(benchmark: Benchmark) -> str:
    assert benchmark.latency is not None
    total, measured = sum(benchmark.kernels_ms.values()), benchmark.latency.median_ms
    return (
        f"The times of {wording.counted(len(benchmark.kernels_ms), 'kernel')} add up to "
        f"{wording.ms_text(total)}, which is {total / measured:.0%} of the measured "
        f"{wording.ms_text(measured)}."
    )


def _labels(metrics: Sequence[Metric]) -> str:
    return ", ".join(metric.label for metric in metrics)
