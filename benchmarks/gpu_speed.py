"""Measures what running on a GPU adds to compiling, with and without the resident runtime.

It takes operator cases that pass on the device, and times `mlassay run` on them. Then it adds cases
that fail, and compares every verdict with residency on and off, in two shuffled orders. The exit
code is 1 if a target is missed.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlassay.cases.suite import SUITE_FILE, read_suite
from mlassay.cases.walk import generated_cases
from mlassay.config.configs import load_configs
from mlassay.config.lists import ListName
from mlassay.machine.facts import bundle_root, this_runner
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Outcome, Record, read_results, write_results

Row = tuple[str, str, str, bool | None]
SPARE_SHARE = 0.2
"""Further cases to try, since some that pass on a CPU fail on the device."""


@dataclass
class Harness:
    root: Path
    arguments: list[str]

    def run(self, cache: str, *arguments: str) -> tuple[float, list[Record]]:
        results = self.root / "results.json"
        command = [sys.executable, "-m", "mlassay", "run", *arguments, *self.arguments]
        command += [f"--cache-dir={cache}", f"--results-file={results}"]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode > 1:
            sys.exit(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        print(f"{seconds:6.1f} s: {' '.join(arguments)}", file=sys.stderr, flush=True)
        return seconds, read_results(results).records

    def time_passing(self, cache: str, *arguments: str) -> tuple[float, list[Record]]:
        seconds, records = self.run(cache, "ops/passing", *arguments)
        if red := [record.name for record in records if not record.outcome.green]:
            sys.exit(f"these passed at first, but not with {arguments}: {red}")
        return seconds, records

    def shuffling(self, seed: int) -> str:
        """Return an option that orders the last run's tests at random: the longest start first."""
        results, times = read_results(self.root / "results.json"), random.Random(seed)
        for record in results.records:
            if (self.root / "ops/failing" / Path(record.case).name).exists():
                record.case = record.case.replace("passing/", "failing/")
            for step in record.steps:
                step.seconds = times.random()
        write_results(self.root / f"order-{seed}.json", results)
        return f"--durations-file=order-{seed}.json"


def copy_cases(folder: Path, likely_to_pass: int, likely_to_fail: int) -> None:
    """Choose by the CPU's lists. Three in four of the failing cases fail as they run."""
    (config,) = load_configs(["iree_cpu_default"])
    cache = Workspace(RunOptions()).cache
    cases = generated_cases(read_suite(bundle_root() / "suites/onnx_ops"), cache)
    random.Random(0).shuffle(cases)
    room = Counter(
        {
            None: likely_to_pass,
            ListName.RUN_FAILURES: likely_to_fail - likely_to_fail // 4,
            ListName.COMPILE_FAILURES: likely_to_fail // 4,
        }
    )
    for case in cases:
        listed = next((listing.list_name for listing in config.listings_for(case)), None)
        if room[listed] and not case.skip:
            room[listed] -= 1
            shutil.copytree(case.folder, folder / case.folder.name)


def sort_out(root: Path, records: list[Record], count: int) -> None:
    """Leave `count` cases in ops/passing, and move those that did not pass to ops/failing."""
    passed = sorted(r.case_folder for r in records if r.outcome is Outcome.PASSED)
    if len(passed) < count:
        sys.exit(f"only {len(passed)} of {len(records)} cases pass; give a lower --cases")
    for folder in passed[count:]:
        shutil.rmtree(folder)
    for folder in {record.case_folder for record in records} - set(passed):
        shutil.move(folder, root / "ops/failing" / Path(folder).name)


def verdicts(records: list[Record]) -> dict[str, str]:
    def verdict(record: Record) -> str:
        failure = record.failure
        return (
            f"{record.outcome} at {failure.stage}: {failure.cause}" if failure else record.outcome
        )

    return {Path(record.case_folder).name: verdict(record) for record in records}


def differences(on: list[Record], off: list[Record]) -> list[str]:
    ours, theirs = verdicts(on), verdicts(off)
    return [
        f"{name} ({ours.get(name)} against {theirs.get(name)})"
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    ]


def rows(harness: Harness, count: int) -> Iterator[Row]:
    on, off = "--resident-runtime=on", "--resident-runtime=off"
    _, records = harness.run("first", "ops", on)
    sort_out(harness.root, records, count)
    orders = [harness.shuffling(seed) for seed in (1, 2)]
    assert records[0].stack is not None
    yield "device", "", f"{records[0].stack.device}, {records[0].stack.driver}", None
    failing = Counter(record.failure.stage for record in records if record.failure)
    stages = ", ".join(f"{number} at {stage}" for stage, number in failing.most_common())
    yield "failing cases", "", f"{failing.total()}: {stages}", None

    compiling, _ = harness.time_passing("compile-only", "--skip-all-runs")
    running, records = harness.time_passing("empty", on)
    ratio = running / compiling
    measured = f"{ratio:.2f} x ({running:.1f} s against {compiling:.1f} s)"
    yield f"empty cache, {count} cases", "at most 1.3 x `--skip-all-runs`", measured, ratio <= 1.3
    in_resident = sum(any("resident" in step.name for step in r.steps) for r in records)
    yield "of them, run in the resident", "", str(in_resident), None

    fast, _ = harness.time_passing("first", on, orders[0])
    slow, passing_off = harness.time_passing("first", off, orders[0])
    measured = f"{slow / fast:.1f} x ({fast:.1f} s against {slow:.1f} s)"
    yield "full cache", "at least 10 x faster than with residency off", measured, slow >= 10 * fast

    for number, order in enumerate(orders, 1):
        _, with_on = harness.run("first", "ops", on, order)
        if number == 1:  # The slowest part has just been run in this order.
            with_off = passing_off + harness.run("first", "ops/failing", off, order)[1]
        else:
            _, with_off = harness.run("first", "ops", off, order)
        changed = differences(with_on, with_off)
        measured = "; ".join(changed) or f"all {len(with_on)} the same"
        yield f"verdicts, order {number}", "the same on and off", measured, not changed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="iree_sm80_default")
    parser.add_argument("--cases", type=int, default=300, help="that pass")
    parser.add_argument("--failing", type=int, default=40, help="to add")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--timeout", default="20", help="for each test, in seconds")
    args = parser.parse_args()
    (config,) = load_configs([args.config])
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "ops/failing").mkdir(parents=True)
        (root / "ops" / SUITE_FILE).write_text(json.dumps({"file_format": "mlassay_suite_v1"}))
        copy_cases(root / "ops/passing", round(args.cases * (1 + SPARE_SHARE)), args.failing)
        common = [f"--config-files={config.path}", f"-n{args.workers}", "--timeout", args.timeout]
        harness = Harness(root, ["-q", "--ignore-xfails", *common])
        print(f"{config.name}; {this_runner().cpu}, {this_runner().cores} cores\n")
        print("| Measure | Target | Measured | Met |\n| --- | --- | --- | --- |")
        all_met = True
        for *cells, met in rows(harness, args.cases):
            all_met &= met is not False
            word = {True: "yes", False: "**no**", None: ""}[met]
            print(f"| {' | '.join([*cells, word])} |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
