#!/usr/bin/env python3
"""Measure `mlassay run --reuse-results` against running the same tests again, from a full cache.

The arguments are those of `mlassay run`. The exit code is 1 if reuse takes over a tenth.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from mlassay.records import read_results

PAIRS = 3


def seconds_of(results: Path, *options: str) -> float:
    argv = [sys.executable, "-m", "mlassay", "run", *sys.argv[1:], "--results-file", str(results)]
    started = time.monotonic()
    subprocess.run([*argv, *options], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        stored, results = Path(scratch, "stored.json"), Path(scratch, "results.json")
        seconds_of(stored)
        for _ in range(PAIRS):
            again = seconds_of(results)
            reusing = seconds_of(results, "--reuse-results", str(stored))
            records = read_results(results).records
            reused = sum(record.reused_from is not None for record in records)
            print(f"{again:.1f} s again, {reusing:.1f} s with {reused} of {len(records)} reused")
            ratios.append(reusing / again)
    print(f"Reuse takes {median(ratios):.0%} of the time")
    return int(median(ratios) > 0.1)


if __name__ == "__main__":
    sys.exit(main())
