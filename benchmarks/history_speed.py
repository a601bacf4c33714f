#!/usr/bin/env python3
"""Time `mlassay history check` and the dashboard on a year of nightly runs, at two sizes.

Every benchmark has every metric. Its times have 2% noise and spikes, and one in ten has a step.
The page is opened in the `chromium` on PATH. The exit code is 1 if a target is missed.
"""

import argparse
import json
import resource
import shutil
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from mlassay.history.store import Header, HistoryEntry, HistoryRow, add_entry
from mlassay.metrics import TIME, program_metrics
from mlassay.process.running import Command, run_tool
from mlassay.records import Extent, Outcome
from mlassay.text.markdown import Table
from mlassay.text.wording import size_text

NIGHTS, STEPPED_ONE_IN = 365, 10
MOST_SECONDS_PER_SERIES = 10 / 500
MOST_GROWTH = 1.3
"""Of the time for each series, from the smaller history to the larger."""
MOST_PAGE_BYTES, MOST_PAGE_SECONDS = 25_000_000, 3.0
BROWSER_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
# A chart has its cursor once it is drawn and answers the pointer.
A_CHART_WORKS = "() => document.querySelector('.chart .cursor')"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, nargs="+", default=[500, 5000])
    checks, pages, costs, met = [], [], [], True
    for count in parser.parse_args().series:
        with tempfile.TemporaryDirectory() as name:
            write_history(folder := Path(name), count)
            cpu_seconds, cells = time_check(folder, count)
            costs.append(cpu_seconds / count)
            checks.append([f"{count:,}", *cells])
            made_in, _, peak = _history("report", folder)
            size = (folder / "index.html").stat().st_size
            opened, filtered = time_page(folder / "index.html")
        met &= size < MOST_PAGE_BYTES and opened < MOST_PAGE_SECONDS
        times = [f"{opened:.1f} s", f"{filtered:.2f} s"]
        pages.append([f"{count:,}", f"{made_in:.1f} s", peak, f"{size / 1e6:.1f} MB", *times])
    header = ["Series", "check, CPU time", "Peak memory", "Steps found", "False alarms"]
    print(Table(header, checks, range(5)).markdown(), end="\n\n")
    header = ["Series", "report, CPU time", "Peak memory", "Page", "First chart", "A search"]
    print(Table(header, pages, range(6)).markdown())
    met &= costs[0] <= MOST_SECONDS_PER_SERIES and costs[-1] <= MOST_GROWTH * costs[0]
    return int(not met)


def write_history(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    times = random.normal(1, 0.02, (NIGHTS, count)) * 10 ** random.uniform(0, 3, count)
    times *= np.where(random.random(times.shape) < 0.02, 1.3, 1)
    for series in range(0, count, STEPPED_ONE_IN):
        times[random.integers(20, NIGHTS - 20) :, series] *= 1.05
    others = {}
    for metric in program_metrics():
        noise = random.normal(1, 0.03 * metric.compile_cost, times.shape)
        others[metric.name] = random.integers(1, 100, count) * (metric.floor or 1) * noise
    errors = random.normal(1e-5, 1e-7, times.shape)
    passed = {"outcome": Outcome.PASSED, "extent": Extent.VERIFIED}
    for night in range(NIGHTS):
        header = Header(
            file_format="mlassay_history_v1",
            kind="benchmarks",
            time=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night),
            rows=count,
            config="seeded",
            compiler_version=f"1.{night}",
        )
        figures = zip(*(values[night].round(2).tolist() for values in others.values()), strict=True)
        tonight = zip(times[night].tolist(), errors[night].tolist(), figures, strict=True)
        rows = []
        for index, (ms, error, its) in enumerate(tonight):
            metrics = dict(zip(others, its, strict=True))
            rows.append(
                HistoryRow(name=f"model_{index}", ms=ms, **passed, error=error, metrics=metrics)
            )
        add_entry(folder, HistoryEntry(header, rows))


def time_check(folder: Path, count: int) -> tuple[float, list[str]]:
    cpu_seconds, printed, peak = _history("check", folder, "--json")
    found = {(one["benchmark"], one["metric"]) for one in json.loads(printed)}
    stepped = {(f"model_{index}", TIME.label) for index in range(0, count, STEPPED_ONE_IN)}
    counts = [f"{len(found & stepped)} of {len(stepped)}", str(len(found - stepped))]
    return cpu_seconds, [f"{cpu_seconds:.1f} s", peak, *counts]


def time_page(path: Path) -> tuple[float, float]:
    """Return the seconds from opening the page until a chart works, and the same for a search."""
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
        page = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS).new_page()
        start = time.monotonic()
        page.goto(path.as_uri(), wait_until="commit")
        page.wait_for_function(A_CHART_WORKS)
        opened = time.monotonic() - start
        page.wait_for_function("() => document.querySelectorAll('.chart .cursor').length > 1")
        start = time.monotonic()
        page.fill("input[type=search]", "model_40")
        page.wait_for_function(A_CHART_WORKS)
        return opened, time.monotonic() - start


def _history(action: str, folder: Path, *flags: str) -> tuple[float, str, str]:
    """Return the command's CPU seconds, its output and its peak memory."""
    before = _children_cpu_seconds()
    argv = [sys.executable, "-m", "mlassay", "history", action, "--history", str(folder), *flags]
    done = run_tool(Command(argv))
    if not done.stdout:
        sys.exit(done.stderr)
    return _children_cpu_seconds() - before, done.stdout, size_text(done.peak_memory_bytes or 0)


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    sys.exit(main())
