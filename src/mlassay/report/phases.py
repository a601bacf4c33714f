"""The summary's table of where a quantizing test's time and memory went, phase by phase."""

from collections.abc import Iterator, Sequence

from mlassay.records import Record, Stage, Step
from mlassay.text import markdown as md
from mlassay.text import wording

_HEADER = ("Case", "Config", "Stage", "Phase", "Device", "Time", "Peak host memory")


def phase_table(records: Sequence[Record], limit: int) -> Iterator[str]:
    """Yield the folded table, if any test quantized. The slowest fill its `limit` rows first."""
    quantizing = [record for record in records if _quantizes(record)]
    quantizing.sort(key=lambda record: -sum(step.seconds for step in record.steps))
    rows: list[list[str]] = []
    shown = 0
    while shown < len(quantizing) and len(rows) < limit:
        rows += _rows(quantizing[shown])
        shown += 1
    if rows:
        body = [md.Table(_HEADER, rows, right=[5, 6]).markdown()]
        if rest := len(quantizing) - shown:
            body.append(f"This leaves out {wording.counted(rest, 'quicker test')}.")
        yield md.folded("Calibrating, quantizing, compiling and loading", "\n\n".join(body))


def _quantizes(record: Record) -> bool:
    return any(step.stage is Stage.QUANTIZE and step.device for step in record.steps)


def _rows(record: Record) -> list[list[str]]:
    rows = [["", "", *_cells(step, record)] for step in record.steps if step.device]
    rows[0][:2] = record.name, record.config
    return rows


def _cells(step: Step, record: Record) -> list[str]:
    device = str(step.device)
    if step.device == "GPU" and record.stack and record.stack.device:
        device = record.stack.device
    time = wording.seconds_text(step.seconds) + (" (cached)" if step.cached else "")
    memory = wording.size_text(step.peak_memory_bytes) if step.peak_memory_bytes else ""
    return [step.stage, step.name, device, time, memory]
