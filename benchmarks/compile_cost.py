#!/usr/bin/env python3
"""Measure how often the compile-cost gate is right, and what collecting kernel facts costs.

The exit code is 1 if a target is missed.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from typing import NamedTuple

from mlassay.backends.iree.diagnostics import PASS_TIME_FLAGS, split_pass_times
from mlassay.backends.iree.kernels import (
    choice_flags,
    read_statistics,
    statistics_flags,
    with_choices,
    with_code_facts,
)
from mlassay.backends.iree.tools import COMPILER, find_tool
from mlassay.cli.main import main as mlassay
from mlassay.machine.facts import bundle_root
from mlassay.process.running import Command, run_tool
from mlassay.text.markdown import Table

CONFIG = "iree_gfx90a_default"
TARGET = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx90a"]
# Runs the real compiler, and then spins for a share of the CPU time that it took.
SLOWER = """#!/usr/bin/env -S python3 -IS
import os, sys, time
pid = os.posix_spawn({real!r}, [{real!r}, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(pid, 0)
while time.process_time() < (usage.ru_utime + usage.ru_stime) * {share}:
    pass
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Row(NamedTuple):
    measure: str
    result: str
    target: str
    met: bool


def gate_rows(case: Path, folder: Path, reruns: int, slowed: int) -> list[Row]:
    def is_red(*options: str) -> bool:
        common = ["--skip-all-runs", "--no-compile-cache", "--config-files", CONFIG, "--full"]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            code = mlassay(["bench", str(case), *common, "--baselines", str(folder), *options])
        if code not in (0, 1):
            raise SystemExit(errors.getvalue())
        return bool(code)

    def against_the_real_one(share: float) -> list[str]:
        real, wrapper = find_tool(COMPILER, None), folder / str(share) / COMPILER
        wrapper.parent.mkdir()
        wrapper.write_text(SLOWER.format(real=str(real), share=share))
        wrapper.chmod(0o755)
        return ["--iree-bin-dir", str(wrapper.parent), "--against-iree-bin-dir", str(real.parent)]

    same, slower = against_the_real_one(0), against_the_real_one(0.5)
    is_red("--update-baseline")
    apart = sum(is_red() for _ in range(reruns))
    in_turns = sum(is_red(*same) for _ in range(reruns))
    caught = sum(is_red(*slower) for _ in range(slowed))
    return [
        Row("Unchanged, red against a baseline", f"{apart} of {reruns}", "none", not apart),
        Row("Unchanged, red in turns", f"{in_turns} of {reruns}", "none", not in_turns),
        Row(
            "Made 50% slower, red in turns",
            f"{caught} of {slowed}",
            "all",
            caught == slowed,
        ),
    ]


def overhead_row(case: Path, folder: Path, pairs: int) -> Row:
    module, statistics = folder / "module.vmfb", folder / "statistics.csv"
    plain = [str(find_tool(COMPILER, None)), "model.mlir", *TARGET, "-o", str(module)]

    def without_facts() -> float:
        return run_tool(Command(plain, case)).cpu_seconds

    def with_facts() -> float:
        printing = choice_flags(folder / "printed", has_spec=False)
        argv = [*plain, *statistics_flags(statistics), *PASS_TIME_FLAGS, *printing]
        done, started = run_tool(Command(argv, case)), time.process_time()
        split_pass_times(done.stderr, done.cpu_seconds)
        kernels = read_statistics(statistics.read_text()).kernels
        with_choices(with_code_facts(kernels, module), folder / "printed")
        return done.cpu_seconds + time.process_time() - started

    ratios = []
    for number in range(pairs):
        order = [without_facts, with_facts][:: -1 if number % 2 else 1]
        seconds = {compile_once: compile_once() for compile_once in order}
        ratios.append(seconds[with_facts] / seconds[without_facts])
    added = median(ratios) - 1
    return Row("CPU time added by collecting facts", f"{added:+.1%}", "at most 5%", added <= 0.05)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = bundle_root() / "suites/sdxl/blocks/downsample"
    parser.add_argument("--case", type=Path, default=default, help="a folder with model.mlir")
    parser.add_argument("--reruns", type=int, default=20)
    parser.add_argument("--slowed", type=int, default=10)
    parser.add_argument("--pairs", type=int, default=11)
    args = parser.parse_args()
    os.environ.pop("GITHUB_STEP_SUMMARY", None)
    with tempfile.TemporaryDirectory() as scratch:
        rows = gate_rows(args.case, Path(scratch), args.reruns, args.slowed)
        rows.append(overhead_row(args.case, Path(scratch), args.pairs))
    print(Table(["Measure", "Result", "Target"], [row[:3] for row in rows], [1]).markdown())
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
