#!/usr/bin/env python3
"""Time `mlassay history check` on a year of nightly runs, and on ten times as many series.

The series have 2% noise and spikes, and one in ten has a step. The exit code is 1 if the CPU time
misses a target.
"""

import argparse
import json
import resource
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from mlassay.perf.history.entries import Header, HistoryEntry, HistoryRow
from mlassay.perf.history.store import add_entry
from mlassay.records import Extent, Outcome
from mlassay.report.markdown import Table
from mlassay.report.wording import size_text
from mlassay.system.command import Command
from mlassay.system.process import run_tool

NIGHTS, STEPPED_ONE_IN = 365, 10
MOST_SECONDS_PER_SERIES = 10 / 500
MOST_GROWTH = 1.3
"""Of the time for each series, from the smaller history to the larger."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, nargs="+", default=[500, 5000])
    rows, costs = [], []
    for count in parser.parse_args().series:
        with tempfile.TemporaryDirectory() as folder:
            _write_history(Path(folder), count)
            check = ["history", "check", "--json", "--history", folder]
            before = _children_cpu_seconds()
            done = run_tool(Command([sys.executable, "-m", "mlassay", *check]))
            cpu_seconds = _children_cpu_seconds() - before
        if not done.stdout:
            sys.exit(done.stderr)
        names = {found["benchmark"] for found in json.loads(done.stdout)}
        stepped = {f"model_{index}" for index in range(0, count, STEPPED_ONE_IN)}
        costs.append(cpu_seconds / count)
        times = [f"{seconds:.1f} s" for seconds in (cpu_seconds, done.seconds)]
        found = [f"{len(names & stepped)} of {len(stepped)}", str(len(names - stepped))]
        rows.append([f"{count:,}", *times, size_text(done.peak_memory_bytes or 0), *found])
    header = ["Series", "CPU time", "Wall time", "Peak memory", "Steps found", "False alarms"]
    print(Table(header, rows, range(6)).markdown())
    return int(costs[0] > MOST_SECONDS_PER_SERIES or costs[-1] > MOST_GROWTH * costs[0])


def _write_history(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    times = random.normal(100, 2, (NIGHTS, count))
    times *= np.where(random.random(times.shape) < 0.02, 1.3, 1)
    for series in range(0, count, STEPPED_ONE_IN):
        times[random.integers(20, NIGHTS - 20) :, series] *= 1.05
    for night, of_night in enumerate(times.tolist()):
        header = Header(
            file_format="mlassay_history_v1",
            kind="benchmarks",
            time=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night),
            rows=count,
            config="seeded",
        )
        passed = HistoryRow(name="", outcome=Outcome.PASSED, extent=Extent.VERIFIED, error=1e-6)
        rows = [
            passed.model_copy(update={"name": f"model_{index}", "ms": ms})
            for index, ms in enumerate(of_night)
        ]
        add_entry(folder, HistoryEntry(header, rows))


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    sys.exit(main())
