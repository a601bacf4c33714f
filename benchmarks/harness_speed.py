"""Measures what `mlassay run` costs beyond the tools that it calls.

The operator cases are the ONNX standard's, imported to MLIR and laid out as flag-file cases. Two
baselines run beside the harness: the bare binaries in a loop (the floor), and the `iree-*` commands
that pip installs, called once per stage. The exit code is 1 if a target is missed.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

from mlassay.backends.iree.compiler import import_onnx
from mlassay.backends.iree.tools import find_tool
from mlassay.cases.case import Case
from mlassay.cases.suite import read_suite
from mlassay.cases.walk import generated_cases
from mlassay.config.configs import load_configs
from mlassay.machine.facts import bundle_root, this_runner
from mlassay.numerics.element_types import DTYPES, describe
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.workspace import Workspace

COMPILE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]
RUN_FLAGS = ["--device=local-sync"]
FLAG_FILE = "run_module_io_flags.txt"
SMALL_SUITE = 57
CASES_A_TURN = 5
COMMANDS = Path(sys.executable).parent
TOOLS = ("iree-compile", "iree-run-module")


def operator_cases(workspace: Workspace) -> Iterator[Case]:
    """Yield, in a fixed random order, the cases that pass and that a flag file can express."""
    (config,) = load_configs(["iree_cpu_default"])
    cases = generated_cases(read_suite(bundle_root() / "suites/onnx_ops"), workspace.cache)
    random.Random(0).shuffle(cases)
    for case in cases:
        outputs = case.document.outputs if case.document else ()
        plain = outputs and all(output.dtype in ("f32", "i32", "i64") for output in outputs)
        if plain and not config.listings_for(case):
            yield case


def write_case(case: Case, folder: Path, workspace: Workspace) -> None:
    assert case.document is not None
    shutil.copytree(case.folder, folder, ignore=shutil.ignore_patterns("*.json", "*.onnx"))
    source = import_onnx(workspace.new_job("", case, None), case.folder / str(case.onnx))
    # Some tests share a model, which the cache would compile only once.
    (folder / "model.mlir").write_text(f"{source.read_text()}// {folder.name}\n")
    flags = [
        f"--{flag}={describe(tensor.shape, DTYPES[tensor.dtype])}=@{tensor.file}"
        for flag, tensors in [
            ("input", case.document.inputs),
            ("expected_output", case.document.outputs),
        ]
        for tensor in tensors
    ]
    (folder / FLAG_FILE).write_text("\n".join([*flags, "--expected_rtol=1e-3"]))


def timed(argv: Sequence[object], cwd: Path) -> tuple[float, int]:
    """Return the seconds and the peak bytes of a command that must succeed."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, argv)), cwd=cwd, stdout=log, stderr=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if child.returncode:
            log.seek(0)
            sys.exit(f"{argv} failed in {cwd}:\n{log.read().decode()[-3000:]}")
    return seconds, usage.ru_maxrss * 1024


def loop(folders: Sequence[Path], tools: Sequence[Path], root: Path) -> dict[str, float]:
    (compiler, runtime), module = tools, root / "module.vmfb"
    compile_case = [compiler, "model.mlir", *COMPILE_FLAGS, "-o", module]
    run_case = [runtime, f"--module={module}", *RUN_FLAGS, f"--flagfile={FLAG_FILE}"]
    return {f.name: timed(compile_case, f)[0] + timed(run_case, f)[0] for f in folders}


def harness_command(suite: str, cache: str, *arguments: str) -> list[object]:
    options = ["-q", "--config-files=config.json", f"--cache-dir={cache}", *arguments]
    return [COMMANDS / "mlassay", "run", suite, *options]


def harness(root: Path, suite: str, cache: str, *arguments: str) -> tuple[float, int]:
    return timed(harness_command(suite, cache, *arguments), root)


class SlicedRun:
    """One command, which gets the machine only for a few seconds at a time."""

    def __init__(self, argv: Sequence[object], cwd: Path) -> None:
        self._start = partial(
            psutil.Popen,
            list(map(str, argv)),
            cwd=cwd,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
        )
        self._tree: list[psutil.Process] = []
        self._code: int | None = None
        self.seconds = 0.0

    def run_for(self, seconds: float | None) -> None:
        if self._code is not None:
            return
        started = time.perf_counter()
        self._tree = self._tree or [self._start()]
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        try:
            self._code = self._tree[0].wait(seconds)
        except psutil.TimeoutExpired:
            self._tree = list(suspended(self._tree[0]))
        self.seconds += time.perf_counter() - started
        if self._code:
            sys.exit(f"{self._start.args[0]} exited with {self._code}")


def suspended(process: psutil.Process) -> Iterator[psutil.Process]:
    """Parents first, so that none starts another child unseen."""
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        yield process
        for child in process.children():
            yield from suspended(child)


def measure_empty_cache(root: Path, wrapped: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Return each contender's seconds, and the floor's for each case.

    They take turns, because a shared machine drifts by more than the margin that is measured.
    """
    folders = sorted(root.glob("ops/*/*"))
    bare, commands = [find_tool(tool, None) for tool in TOOLS], [COMMANDS / tool for tool in TOOLS]
    one = SlicedRun(harness_command("ops", "one"), root)
    two = SlicedRun(harness_command("ops", "two", "-n2"), root)
    floor: dict[str, float] = {}
    through_commands: dict[str, float] = {}
    for start in range(0, len(folders), CASES_A_TURN):
        some = folders[start : start + CASES_A_TURN]
        floor |= (turn := loop(some, bare, root))
        one.run_for(sum(turn.values()))
        two.run_for(sum(turn.values()) / 2)
        through_commands |= loop(some[:1], commands, root) if wrapped else {}
    one.run_for(None)
    two.run_for(None)
    share = sum(floor[name] for name in through_commands) / sum(floor.values()) or 1
    seconds = {"wrapped": sum(through_commands.values()) / share}
    return seconds | {"one": one.seconds, "two": two.seconds}, floor


def measure_collection(root: Path, count: int) -> tuple[float, int]:
    template = next(root.glob("ops/*/*"))
    for number in range(count):
        folder = root / f"many{count}/case{number}"
        shutil.copytree(template, folder, copy_function=os.link)
    return min(harness(root, f"many{count}", "one", "--collect-only", "-q") for _ in range(2))


def median_seconds(run: Callable[[], tuple[float, int]]) -> float:
    return statistics.median(run()[0] for _ in range(5))


def rows(root: Path, count: int, wrapped: bool) -> Iterator[tuple[str, str, str, bool | None]]:
    seconds, by_case = measure_empty_cache(root, wrapped)
    floor = sum(by_case.values())
    yield f"the floor, {count} cases", "", f"{floor:.1f} s", None
    if wrapped:
        label = f"the `iree-*` commands, on 1 case in {CASES_A_TURN}"
        yield label, "", f"{seconds['wrapped'] / floor:.2f} x the floor", None
    ratio, gain = seconds["one"] / floor, seconds["one"] / seconds["two"]
    yield "empty cache, one worker", "at most 1.05 x the floor", f"{ratio:.3f} x", ratio <= 1.05
    yield "empty cache, `-n 2`", "at least 1.8 x faster", f"{gain:.2f} x", gain >= 1.8

    few = median_seconds(lambda: harness(root, "ops/first", "one"))
    share = few / sum(by_case[folder.name] for folder in root.glob("ops/first/*"))
    measured = f"{share:.1%} ({few:.2f} s)"
    yield f"full cache, {SMALL_SUITE} cases", "at most 5% of the floor", measured, share <= 0.05
    each = (median_seconds(lambda: harness(root, "ops", "one")) - few) / (count - SMALL_SUITE)
    yield "full cache, per further case", "at most 10 ms", f"{each * 1e3:.1f} ms", each <= 0.01

    (half, _), (whole, peak) = (measure_collection(root, size) for size in (5_000, 10_000))
    measured = f"{whole:.1f} s, {peak / 1e6:.0f} MB; {whole / half:.2f} x the time of 5,000"
    met = whole < 5 and peak < 300e6 and whole / half < 2.2
    yield "collecting 10,000 cases", "under 5 s and 300 MB, linear", measured, met
    helping = median_seconds(lambda: timed([COMMANDS / "mlassay", "--help"], root))
    yield "`mlassay --help`", "under 0.2 s", f"{helping:.3f} s", helping < 0.2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300, help=f"more than {SMALL_SUITE}")
    parser.add_argument("--no-wrapped", action="store_true", help="leave out the second baseline")
    args = parser.parse_args()
    if args.cases <= SMALL_SUITE:
        parser.error(f"--cases must be more than {SMALL_SUITE}")
    workspace = Workspace(RunOptions())
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for number, case in enumerate(islice(operator_cases(workspace), args.cases)):
            part = "first" if number < SMALL_SUITE else "rest"
            write_case(case, root / "ops" / part / case.folder.name, workspace)
        config = {"iree_compile_flags": COMPILE_FLAGS, "iree_run_module_flags": RUN_FLAGS}
        (root / "config.json").write_text(json.dumps({"config_name": "cpu", **config}))
        print(f"{this_runner().cpu}, {this_runner().cores} cores\n")
        print("| Measure | Target | Measured | Met |\n| --- | --- | --- | --- |")
        verdicts = []
        for *cells, met in rows(root, args.cases, not args.no_wrapped):
            verdicts.append(met)
            word = {True: "yes", False: "**no**", None: ""}[met]
            print(f"| {' | '.join([*cells, word])} |", flush=True)
    return 1 if False in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
