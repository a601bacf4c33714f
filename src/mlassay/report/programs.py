"""What reports say about compiled programs: their figures, changes and kernel times."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from mlassay.bench.comparison import Assessment, KernelChange
from mlassay.bench.programs import ANOTHER_RUN, KernelRise, Loss, ProgramComparison
from mlassay.bench.results import Benchmark
from mlassay.metrics import (
    SIZE,
    SIZE_WITH_WEIGHTS,
    TIME,
    TUNED,
    WITHOUT_MATRIX_CORES,
    Metric,
    program_metrics,
)
from mlassay.records import Record, Stage, Step
from mlassay.text import kernels as kernel_text
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.text.markdown import Table

TO_THE_CODE = "To see the code:"
_MOST_NAMED = 10
_MOST_LISTED = 30
"""Of each kind of change to a kernel. A pull request's comment has little room."""
_MARKS = {
    Assessment.REGRESSED: "❌",
    Assessment.MIXED: "🔀",
    Assessment.UNTIMED: "⚪",
    Assessment.IMPROVED: "🔆",
}
_PARTS_IN_WORDS = {
    WITHOUT_MATRIX_CORES: ("on matrix cores", "no matrix instructions"),
    TUNED: ("set by the tuning spec", "not set by it"),
}
"""What a kernel was and is, when its part in a metric got worse."""


class FigureColumns:
    """A table's columns for the time of each stage, and for each metric that some record has."""

    def __init__(self, records: Sequence[Record], *, with_run: bool = False) -> None:
        self._stages = [Stage.COMPILE, Stage.RUN] if with_run else [Stage.COMPILE]
        measured: set[str] = set()
        for record in records:
            measured.update(record.figures)
            if _steps(record, Stage.QUANTIZE) and Stage.QUANTIZE not in self._stages:
                self._stages.insert(0, Stage.QUANTIZE)
        self._metrics = [metric for metric in program_metrics() if metric.name in measured]
        self.header = [*map(str.capitalize, self._stages), *(m.title for m in self._metrics)]

    def cells(self, record: Record) -> list[str]:
        times = [time_cell(_steps(record, stage)) for stage in self._stages]
        figures = record.figures
        return times + [wording.figure_text(m, figures.get(m.name)) for m in self._metrics]


def time_cell(steps: Sequence[Step]) -> str:
    """Return their total time. A cached step counts with the time that it first took."""
    if not steps:
        return ""
    time = wording.seconds_text(sum(step.seconds for step in steps))
    return f"{time} (cached)" if any(step.cached for step in steps) else time


def _steps(record: Record, stage: Stage) -> list[Step]:
    return [step for step in record.steps if step.stage is stage]


def changes_text(comparison: ProgramComparison, assessment: Assessment) -> str:
    """Give the verdict, and say in a line what changed. Return "" if nothing is known to have."""
    moved = {change.metric: change for change in comparison.changes}
    if SIZE in moved:  # Otherwise the same change would be listed twice.
        moved.pop(SIZE_WITH_WEIGHTS, None)
    parts = []
    if comparison.lost:
        parts.append(f"no figure for {_labels(comparison.lost)}")
    parts += map(wording.change_text, moved.values())
    hidden = [loss.change.metric for loss in comparison.losses if not loss.change.worsened]
    parts += [f"a kernel newly counts in {metric.label}" for metric in hidden]
    if differing := sum(pair.changed for pair in comparison.pairs):
        parts.append(f"{wording.counted(differing, 'kernel')} changed")
    elif comparison.same_code is False and not parts:
        parts.append("different code with the same figures")
    line = ", ".join(parts)
    if comparison.red:
        return f"❌ {line}"
    if assessment is Assessment.UNCHANGED:
        return f"unchanged code, {line}" if line else "unchanged"
    if line and assessment in _MARKS and assessment is not Assessment.REGRESSED:
        return f"{_MARKS[assessment]} {assessment}: {line}"
    return line


def caveats(comparison: ProgramComparison, old_side: str) -> list[str]:
    """Say what was not judged."""
    notes = []
    if comparison.cost_unjudged == ANOTHER_RUN:
        notes.append("compile time is too noisy between runs: confirm it with bench --against-*")
    elif comparison.cost_unjudged:
        notes.append(f"compile cost not judged ({comparison.cost_unjudged})")
    if comparison.same_code is None:
        notes.append("the code may differ: one side has no hash")
    if comparison.lacking:
        notes.append(f"{old_side} lacks {_labels(comparison.lacking)}")
    return notes


def details_markdown(comparison: ProgramComparison) -> list[str]:
    """Show the first loss's table. Fold the others, and the list of all kernels that differ."""
    parts: list[str] = []
    for sentence, table in _regression_details(comparison):
        if table is None:
            parts.append(md.text(sentence))
        elif parts:
            parts.append(md.folded(sentence, table.markdown()))
        else:
            parts += [md.text(sentence), table.markdown()]
    if listing := _kernel_changes(comparison):
        parts.append(md.folded(listing[0], listing[1].markdown()))
    return parts


def kernel_command(
    comparison: ProgramComparison, new: Benchmark, old: Benchmark | None, slowed: str = ""
) -> str:
    """Spell the command that writes the kernel most to blame. It lists all if none stands out."""
    costs_alone = comparison.losses and all(x.change.metric.compile_cost for x in comparison.losses)
    if not new.kernels_command or (costs_alone and not slowed):
        return ""
    words = [new.kernels_command, *(_old_side_options(old, new) if old else [])]
    pairs = [rise.pair for loss in _in_order(comparison.losses) for rise in loss.kernels]
    names = [slowed, *(pair.new.name for pair in pairs if pair.new)]
    if name := next(filter(None, names), None):
        words.append(f"--kernel {shlex.quote(name)}")
    return " ".join(words)


def _old_side_options(old: Benchmark, new: Benchmark) -> list[str]:
    """Return none if the runs differ in what no option names, such as the installed release."""
    options = []
    if old.against_config not in ("", new.against_config):
        options.append(old.against_config)
    if old.against_build not in ("", new.against_build):
        return [*options, old.against_build]
    stacks = old.record.stack, new.record.stack
    compilers = {stack.details.get("compiler_sha256") for stack in stacks if stack}
    return options if len(compilers) == 1 else []


def command_markdown(command: str) -> list[str]:
    return [f"{TO_THE_CODE}\n\n{md.code_block(command, 'sh')}"] if command else []


def kernels_text(comparison: ProgramComparison) -> list[str]:
    listing = _kernel_changes(comparison)
    return [f"{listing[0]}\n{listing[1].aligned()}"] if listing else []


def _kernel_changes(comparison: ProgramComparison) -> tuple[str, Table] | None:
    """List the kernels that came, went or changed, under a line that counts them."""
    rows, counts = [], Counter[str]()
    for pair in kernel_text.changed_pairs(comparison.pairs):
        word = kernel_text.change_word(pair)
        counts[word] += 1
        if counts[word] <= _MOST_LISTED:
            rows.append([word, pair.kernel.name, "; ".join(kernel_text.changed_facts(pair))])
    if not rows:
        return None
    line = f"Kernels: {kernel_text.change_counts(comparison.pairs)}."
    if len(rows) < counts.total():
        line += f" These are the first {_MOST_LISTED} of each kind."
    return line, Table(["Change", "Kernel", "What differs"], rows).without_empty_columns()


def regressions_text(comparison: ProgramComparison) -> list[str]:
    return [
        f"{sentence}\n{table.aligned()}" if table else sentence
        for sentence, table in _regression_details(comparison)
    ]


def _regression_details(comparison: ProgramComparison) -> Iterator[tuple[str, Table | None]]:
    """For each loss, yield a sentence, and a table of the kernels or passes behind it."""
    for loss in _in_order(comparison.losses):
        change = loss.change
        old, new = (wording.figure_text(change.metric, x) for x in (change.old, change.new))
        sentence = f"{change.metric.title}: {new}, and {old} before."
        if (count := len(loss.kernels or loss.passes)) > _MOST_NAMED:
            sentence += f" These are the {_MOST_NAMED} largest of {count:,} rises."
        yield sentence, _cause_table(loss)


def _in_order(losses: Sequence[Loss]) -> list[Loss]:
    """Spills and the like come first: they are often the cause of a change in size."""
    return sorted(losses, key=lambda loss: not loss.change.metric.per_kernel)


def kernel_rise_table(metric: Metric, rises: Sequence[KernelRise]) -> Table:
    def cells(rise: KernelRise) -> list[str]:
        old, new = (wording.figure_text(metric, part) for part in (rise.old, rise.new))
        old, new = _PARTS_IN_WORDS.get(metric, (old, new))
        sides = (rise.pair.new, new), (rise.pair.old, old)
        return [rise.pair.kernel.name, *(text if has else "no such kernel" for has, text in sides)]

    return Table(["Kernel", "New", "Old"], list(map(cells, rises[:_MOST_NAMED])), (1, 2))


def _cause_table(loss: Loss) -> Table | None:
    if loss.kernels:
        return kernel_rise_table(loss.change.metric, loss.kernels)
    rows = []
    for rise in loss.passes[:_MOST_NAMED]:
        times = [wording.seconds_text(s) if s else "" for s in (rise.new_seconds, rise.old_seconds)]
        rows.append([rise.name, *times])
    return Table(["Pass that grew", "New", "Old"], rows, (1, 2)) if rows else None


def times_table(benchmark: Benchmark, limit: int | None = None) -> Table:
    """List the kernels, the slowest first. A share is of the model's measured time."""
    assert benchmark.latency is not None
    kernels = {kernel.name: kernel for kernel in benchmark.record.kernels}
    header = ["Slowest kernels", "Time", "Share", "Launches", "TFLOP/s"]
    rows = []
    for name, ms in sorted(benchmark.kernels_ms.items(), key=lambda kernel: -kernel[1])[:limit]:
        launches = f"{benchmark.launches[name]:,}" if name in benchmark.launches else ""
        rate = ""
        if kernel := kernels.get(name):
            launches = f"{kernel.launches:,}"
            if kernel.flops and kernel.launches and ms:
                rate = wording.number_text(kernel.flops * kernel.launches / ms / 1e9)
        share = f"{ms / benchmark.latency.median_ms:.1%}"
        rows.append([name, wording.ms_text(ms), share, launches, rate])
    return Table(header, rows, range(1, len(header))).without_empty_columns()


def time_changes_table(changes: Sequence[KernelChange]) -> Table:
    rows = []
    for change in changes:
        new, old = (wording.figure_text(TIME, ms) for ms in (change.new_ms, change.old_ms))
        sign = "-" if change.added_ms < 0 else "+"
        rows.append([change.name, new, old, sign + wording.ms_text(abs(change.added_ms))])
    return Table(["Kernels that changed most", "New", "Old", "Change"], rows, (1, 2, 3))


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
