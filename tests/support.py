"""Small cases and configs for tests to run through the real compiler."""

import json
import math
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from forks import fork_module
from mlassay.backends.iree.tools import find_tool
from mlassay.numerics.block_sums import signed_sums, signs_at
from mlassay.records import read_results

CHECKOUT = Path(__file__).resolve().parents[1]
CPU_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
]
ABS = """\
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = math.absf %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
UNCOMPILABLE = "func.func @main() {\n  nowhere.op\n  return\n}\n"
HANG = (CHECKOUT / "tests/traps/hang/case/model.mlir").read_text()
RIGHT = "--input=4xf32=-1 2 -3 4\n--expected_output=4xf32=1 2 3 4\n"
WRONG = "--input=4xf32=-1 2 -3 4\n--expected_output=4xf32=1 2 3 5\n"


def write_case(folder, flags=RIGHT, source=ABS):
    """Write a case folder of the kind that has a flag file."""
    folder.mkdir(parents=True)
    (folder / "model.mlir").write_text(source)
    (folder / "run_module_io_flags.txt").write_text(flags)
    return folder


def write_config(path, **keys):
    defaults = {
        "config_name": "cpu",
        "iree_compile_flags": CPU_FLAGS,
        "iree_run_module_flags": ["--device=local-sync"],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(defaults | keys, indent=2) + "\n")
    return path


def write_faulty_tools(folder, compiler="", runtime=""):
    """Make an --iree-bin-dir whose tools run a shell fragment on any real case, then the real tool.

    For faults that the real tools cannot be made to have. `$0.count` holds one line per call.
    """
    folder.mkdir()
    for name, fault in (("iree-compile", compiler), ("iree-run-module", runtime)):
        real = find_tool(name, None)
        script = (
            f'#!/bin/sh\ncase "$*" in *model.mlir*|*"=4xf32=-1"*)\necho >> "$0.count"\n'
            f'calls=$(wc -l < "$0.count")\nreal="{real}"\n{fault}\n;; esac\nexec "{real}" "$@"\n'
        )
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    return folder


@dataclass
class Printed:
    code: int
    out: str
    err: str

    @property
    def output(self):
        return self.out + self.err


@dataclass
class Finished:
    code: int
    output: str
    results_file: Path

    @property
    def results(self):
        return read_results(self.results_file)

    @property
    def records(self):
        return {record.name: record for record in self.results.records}

    @property
    def record(self):
        (only,) = self.results.records
        return only

    @property
    def outcomes(self):
        return {name: record.outcome.value for name, record in self.records.items()}


def mlassay_command(*arguments):
    """For tests of the start itself, or of the process's pipes. Others use `run_mlassay`."""
    return [sys.executable, "-m", "mlassay", *map(str, arguments)]


def run_mlassay(cwd, *arguments, env=None):
    """Run the command as a user would. `run` also gets --results-file, for the test to read."""
    results = cwd / "results.json"
    if arguments[0] == "run":
        arguments = [*arguments, "--results-file", results]
    return Finished(*run_module(cwd, ["mlassay", *arguments], env), results)


def run_pytest(cwd, *arguments):
    """Run plain pytest as a user would."""
    argv = ["pytest", "--assert=plain", *arguments]  # A fork's plugins are too early to rewrite.
    return Finished(*run_module(cwd, argv), cwd / "results.json")


def run_module(cwd, argv, env=None):
    """Return the exit code of `python -m *argv`, and what it wrote to both streams."""
    with tempfile.NamedTemporaryFile() as log:
        process = fork_module(argv, cwd, os.environ | (env or {}), log.name)
        try:
            process.join()
        finally:
            process.kill()  # The test may have timed out.
        return process.exitcode, Path(log.name).read_text()


def processes_marked(mark):
    """Return the live processes that inherited TEST_MARK=mark."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == str(mark):
                found.append(process)
    return found


def right_answer(reference):
    """A result that meets a check. Between samples it is made up, to give each block's sum."""
    step, size = reference.sample_step, math.prod(reference.shape)
    flat = np.repeat(reference.values, step)[:size]
    if reference.blocks:
        positions = np.arange(size)
        blocks, free = positions // step, positions % step > 0
        lacking = reference.blocks.sums - signed_sums(flat, step)
        shares = lacking / np.bincount(blocks, free).clip(1)
        flat = flat + free * signs_at(positions) * shares[blocks]
    return flat.reshape(reference.shape).astype(reference.dtype)
