"""Reading times from the JSON of Google Benchmark, which `iree-benchmark-module` also writes."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import BaseModel

from mlassay.errors import BadFileError
from mlassay.history.importing import IMPORT_LIMIT, Imported, Measurement
from mlassay.history.spellings import CellError, DateOrder, in_ms, read_dates
from mlassay.records import parse_stored
from mlassay.storage.files import read_text


class _Context(BaseModel):
    date: str


class _Row(BaseModel):
    name: str
    run_name: str | None = None
    aggregate_name: str | None = None
    real_time: float | None = None
    time_unit: Literal["ns", "us", "ms", "s"] = "ns"
    error_occurred: bool = False
    skipped: bool = False

    @property
    def ms(self) -> float | None:
        if self.error_occurred or self.skipped or self.real_time is None:
            return None
        return in_ms(self.real_time, self.time_unit) if 0 < self.real_time < float("inf") else None


class _Report(BaseModel):
    context: _Context
    benchmarks: list[_Row]


def read_report(path: Path, date_order: DateOrder | None = None) -> Imported:
    """Give each benchmark one time: the median of its repetitions' wall times."""
    text = read_text(path, IMPORT_LIMIT)
    report = parse_stored(text, _Report, f"{path} is not Google Benchmark's JSON")
    # Early releases wrote 2015/03/17-18:40:25.
    date = re.sub(r"(?<=/\d\d)-", " ", report.context.date)
    try:
        time = read_dates([date], date_order)[date]
    except CellError as error:
        raise BadFileError(f"{path}: context.date: {error}") from error

    times: dict[str, dict[str | None, list[float]]] = {}
    for row in report.benchmarks:
        if row.aggregate_name in (None, "median", "mean"):
            by_aggregate = times.setdefault(row.run_name or row.name, defaultdict(list))
            if row.ms is not None:
                by_aggregate[row.aggregate_name].append(row.ms)
    measurements, without_time = [], []
    for name, by_aggregate in times.items():
        # --benchmark_report_aggregates_only leaves the repetitions out.
        if found := by_aggregate[None] or by_aggregate["median"] or by_aggregate["mean"]:
            measurements.append(Measurement(time, name, median(found)))
        else:
            without_time.append(name)
    if not measurements:
        raise BadFileError(f"{path}: none of its benchmarks has a time")
    return Imported(measurements, without_time)
