"""The part of a summary that says where the time goes: cliffs, models, and the costliest layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlassay.bench.layers import Cliff, LayerResult, by_model, find_cliffs, lacks_matrix_cores
from mlassay.text import wording
from mlassay.text.markdown import Table

_ROWS_SHOWN = 5
"""Of each of the three tables, so that they fit on one screen."""
_ROWS_PRINTED = 15


def render_layers(results: Sequence[LayerResult], other: str = "") -> Iterator[str]:
    """Yield Markdown sections. `other` names the other side of a comparison."""
    for title, things, table in _tables(results, other):
        first, *rest = table.shortened(_ROWS_SHOWN, things)
        yield from [f"### {title}\n\n{first}", *rest]


def terminal_text(results: Sequence[LayerResult]) -> list[str]:
    parts = []
    for title, things, table in reversed(list(_tables(results, ""))):
        lines = [f"{title}:", replace(table, rows=table.rows[:_ROWS_PRINTED]).aligned()]
        if (more := len(table.rows) - _ROWS_PRINTED) > 0:
            lines.append(f"The summary has {more:,} more {things}.")
        parts.append("\n".join(lines))
    return parts


def _tables(results: Sequence[LayerResult], other: str) -> Iterator[tuple[str, str, Table]]:
    """Each row starts with its config, which is left out if there is only one."""
    has_one_config = len({result.record.config for result in results}) == 1
    for title, things, table in (
        ("Cliffs", "cliffs", _cliffs(find_cliffs(results))),
        ("Models, as the sum of their layers", "models", _models(results, other)),
        ("Where the time goes", "layers", _layers(results, other)),
    ):
        if has_one_config:
            table = replace(table, rows=[["", *row[1:]] for row in table.rows])
        if table.rows:
            yield title, things, table.without_empty_columns()


def _cliffs(cliffs: Sequence[Cliff]) -> Table:
    rows = []
    for cliff in cliffs:
        bad, good = cliff.bad, cliff.good
        problems = [f"{_ratio(cliff.factor)} slower"] if cliff.factor else []
        if lacks_matrix_cores(bad.record) and lacks_matrix_cores(good.record) is False:
            problems.append("loses its matrix cores")
        start = [bad.record.config, bad.layer.family, bad.layer.size, _time(bad.ms)]
        held_against = [", ".join(problems), good.layer.size, _time(good.ms)]
        rows.append([*start, *held_against, str(cliff.sizes)])
    header = ["Config", "Layer", "Size", "Time", "Cliff", "Against", "Its time", "Bad sizes"]
    return Table(header, rows, (3, 6, 7))


def _models(results: Sequence[LayerResult], other: str) -> Table:
    """With a ratio, both sums are over the layers that both sides timed."""
    found = []
    for (model, config), layers in by_model(results).items():
        both = [layer for layer in layers if layer.ms and layer.other_ms]
        if timed := both or [layer for layer in layers if layer.ms]:
            ms = sum(layer.ms_in_model for layer in timed)
            other_ms = sum(layer.layer.count * (layer.other_ms or 0) for layer in timed)
            flops = sum(layer.layer.count * layer.layer.flops for layer in timed)
            counted = f"{len(timed):,} of {len(layers):,}{_unchecked(timed)}"
            found.append((ms, [config, model, counted, *_figures(ms, flops, other_ms)]))
    rows = [row for _, row in sorted(found, key=lambda model: -model[0])]
    header = ["Config", "Model", "Layers timed", "Time", "TFLOP/s", f"Time of {other}", "Ratio"]
    return Table(header, rows, range(2, 7))


def _layers(results: Sequence[LayerResult], other: str) -> Table:
    """The layer that costs its model the most time comes first."""
    totals = {
        model: sum(layer.ms_in_model for layer in layers)
        for model, layers in by_model(results).items()
    }
    rows = []
    for result in sorted(results, key=lambda result: -result.ms_in_model):
        record, layer = result.record, result.layer
        if result.ms:
            in_model = ["", "", ""]
            if total := totals.get((layer.model, record.config)):
                in_model = [layer.model, f"{layer.count:,}", f"{result.ms_in_model / total:.1%}"]
            figures = _figures(result.ms, layer.flops, result.other_ms)
            rows.append([record.config, record.variant + _unchecked([result]), *figures, *in_model])
    header = ["Config", "Layer", "Time", "TFLOP/s", f"Time of {other}", "Ratio"]
    return Table([*header, "Model", "Calls", "Share"], rows, (2, 3, 4, 5, 7, 8))


def _figures(ms: float, flops: int, other_ms: float | None) -> list[str]:
    rate = wording.number_text(flops / ms / 1e9)
    return [_time(ms), rate, _time(other_ms), _ratio(ms / other_ms) if other_ms else ""]


def _unchecked(results: Sequence[LayerResult]) -> str:
    count = sum(result.unchecked for result in results)
    if not count:
        return ""
    return " (unchecked)" if count == len(results) else f" ({count:,} unchecked)"


def _time(ms: float | None) -> str:
    return wording.ms_text(ms) if ms else ""


def _ratio(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:#.2g}x"
