"""The table of accuracy, which stands apart from the rates of a model list's rows."""

from collections.abc import Iterator, Sequence

from mlassay.metrics import ACCURACY, Metric
from mlassay.records import Outcome, Record
from mlassay.text import wording
from mlassay.text.markdown import Table

_SHOWN = 50


def accuracy_table(pairs: Sequence[tuple[Record, Record | None]]) -> Table | None:
    """Each record comes with its twin from an old run, if there is one. None if no row ran."""
    pairs = [(new, old) for new, old in pairs if new.precision and new.run_requested]
    if all(new.outcome is Outcome.SKIPPED for new, _ in pairs):
        return None
    several_configs = len({new.config for new, _ in pairs}) > 1
    rows = []
    for new, old in pairs:
        cells = _cells(new)
        for column, was in enumerate(_cells(old) if old else ()):
            if was and was != cells[column]:
                cells[column] = f"{cells[column] or 'none'}, was {was}"
        if not new.outcome.green:
            cells[0] = f"❌ {cells[0]}"
        for column, metric in enumerate(ACCURACY, len(cells) - len(ACCURACY)):
            cells[column] += _limit_text(new, metric)
        rows.append([new.label if several_configs else new.name, new.precision, *cells])
    header = ["Test", "Precision", "Output", "Relative L2 error", "Samples"]
    header += [metric.title for metric in ACCURACY]
    return Table(header, rows, range(3, len(header))).without_empty_columns()


def render_accuracy(pairs: Sequence[tuple[Record, Record | None]]) -> Iterator[str]:
    """Yield the Markdown sections. Red rows come first if some must be folded."""
    if len(pairs) > _SHOWN:
        pairs = sorted(pairs, key=lambda pair: pair[0].outcome.green)
    if table := accuracy_table(pairs):
        yield "### Accuracy"
        yield from table.shortened(_SHOWN, "rows of accuracy")


def _cells(record: Record) -> list[str]:
    errors = [output.relative_l2 for output in record.outputs if output.relative_l2 is not None]
    return [
        wording.status_word(record),
        f"{max(errors):.1e}" if errors else "",
        f"{record.accuracy[0].samples:,}" if record.accuracy else "",
        *(wording.figure_text(metric, record.figures.get(metric.name)) for metric in ACCURACY),
    ]


def _limit_text(record: Record, metric: Metric) -> str:
    for check in record.accuracy:
        if check.metric == metric.name and check.least is not None:
            limit = wording.figure_text(metric, check.least)
            return f" (✅ at least {limit})" if check.passes else f" (❌ under {limit})"
    return ""
