#!/usr/bin/env python3
"""Measure verifying some tests against only compiling them, each from an empty cache.

The arguments are those of `mlassay run`. The exit code is 1 if it takes over 1.25 times as long.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from mlassay.records import read_results

TARGET = 1.25


def seconds_of(*options: str) -> float:
    """Also print the seconds of each kind of step, summed over all workers."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        argv = [sys.executable, "-m", "mlassay", "run", *sys.argv[1:], *options]
        argv += ["--results-file", str(results), "--cache-dir", f"{scratch}/cache"]
        started = time.monotonic()
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        seconds, steps = time.monotonic() - started, Counter()
        for record in read_results(results).records:
            for step in record.steps:
                steps[step.name] += 0 if step.cached else step.seconds
    print(f"{seconds:.1f} s:", ", ".join(f"{name} {total:.0f} s" for name, total in steps.items()))
    return seconds


def main() -> int:
    compiling, verifying = seconds_of("--skip-all-runs"), seconds_of()
    print(f"Verifying takes {verifying / compiling:.2f} times as long as compiling")
    return int(verifying > TARGET * compiling)


if __name__ == "__main__":
    sys.exit(main())
