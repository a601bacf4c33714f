"""Bisecting builds. Each is the real compiler behind a script, since releases are large downloads.

`.ci/check_triage` bisects published releases.
"""

import os
import shutil
import signal
import subprocess
import time

import pytest

from mlassay.backends.iree.tools import find_tool
from support import (
    WRONG,
    mlassay_command,
    processes_marked,
    write_case,
    write_config,
    write_faulty_tools,
)

CRASH = "kill -SEGV $$"
COMMON = ("case", "--config-files", "c.json")


def matmuls(count):
    matrix = "tensor<128x128xf32>"
    operands = f"ins(%m{{}}, %m0 : {matrix}, {matrix}) outs(%zero : {matrix}) -> {matrix}"
    links = "".join(f"%m{n + 1} = linalg.matmul {operands.format(n)}\n" for n in range(count))
    head = f"func.func @main(%m0: {matrix}) -> {matrix} {{\n"
    return (
        f"{head}%zero = arith.constant dense<0.0> : {matrix}\n{links}return %m{count} : {matrix}}}"
    )


@pytest.fixture
def builds(tmp_path):
    """Make builds b0, b1, ... from the faults of their compilers. None rejects every flag."""
    write_config(tmp_path / "c.json")

    def make(*faults, **case):
        write_case(tmp_path / "case", **case)
        for number, fault in enumerate(faults):
            compiler = write_faulty_tools(tmp_path / f"b{number}", fault or "") / "iree-compile"
            if fault is None:
                compiler.write_text(f"{compiler.read_text().rstrip()} --retired-flag\n")
        return ("bisect", "releases", *COMMON, "--builds", *(f"b{n}" for n in range(len(faults))))

    return make


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("", CRASH), (CRASH, "")])
def test_the_first_build_that_differs_is_named_in_either_direction(mlassay, builds, old, new):
    done = mlassay(*builds(None, old, old, None, new, new, None))
    assert done.code == 0, done.output
    assert done.output.splitlines()[-3:] == [
        "Last build like the first: b2",
        "The change may also be in what was skipped: b3",
        "First build that differs: b4",
    ]
    assert "b0: skipped: a trivial module does not compile" in done.output


@pytest.mark.slow
def test_a_build_that_fails_in_another_way_is_not_named_as_the_cause(mlassay, builds):
    other, reworded, ours = (
        f"echo 'error: {text}' >&2; exit 1"
        for text in ("unknown dialect", "cannot tile a matmul", "cannot tile this matmul")
    )
    done = mlassay(*builds("", other, reworded, ours))
    assert done.output.splitlines()[-2:] == [
        "The change may also be in what was skipped: b1",
        "First build that differs: b2",
    ]


def test_builds_that_do_not_differ_or_cannot_be_judged_blame_none(mlassay, builds):
    command = builds("", "", None)
    done = mlassay(*command)
    assert (done.code, done.output.splitlines()[-1]) == (1, "b0 and b1 do not differ.")
    assert mlassay(*command[:-3], "b0", "b2").code == 4


@pytest.mark.slow
@pytest.mark.parametrize("by", ["size", "dispatches", "time"])
def test_a_change_of_size_dispatches_or_time_is_found(mlassay, builds, tmp_path, by):
    """The last build compiles a longer program, as a lost optimization would leave."""
    (tmp_path / "longer.mlir").write_text(matmuls(40))
    swap = f'shift; exec "$real" {tmp_path}/longer.mlir "$@"'
    command = builds("", ": another build", swap, flags="--input=128x128xf32=0", source=matmuls(2))
    for folder in tmp_path.glob("b?"):
        for tool in ("iree-benchmark-module", "iree-dump-module"):
            (folder / tool).symlink_to(find_tool(tool, None))
    done = mlassay(*command, "--by", by, "--budget", 0.5)
    assert done.output.splitlines()[-2:] == [
        "Last build like the first: b1",
        "First build that differs: b2",
    ]


@pytest.mark.slow
def test_a_step_gives_the_exit_codes_of_git_bisect_run(mlassay, builds):
    builds("", CRASH, None)

    def step(build, *more):
        return mlassay("bisect", "step", *COMMON, "--iree-bin-dir", build, *more).code

    assert [step("b0"), step("b1"), step("b2"), step("not-built")] == [0, 1, 125, 125]
    assert [step("b0", "--against", "b1"), step("b1", "--against", "b1")] == [1, 0]
    assert [step("b0", "--typo"), step("b0", "--by=size"), step("b0", "--against=b2")] == [255] * 3


def test_a_step_calls_nothing_good_that_it_did_not_check(mlassay, builds, tmp_path):
    builds(flags=WRONG)
    write_config(tmp_path / "c.json", skip_run_tests=["case"])
    assert mlassay("bisect", "step", *COMMON).code == 1
    write_config(tmp_path / "c.json", iree_run_module_flags=["--device=absent"])
    assert mlassay("bisect", "step", *COMMON).code == 255
    write_config(tmp_path / "c.json")
    (tmp_path / "case/run_module_io_flags.txt").write_text("--input=@absent.npy")
    assert mlassay("bisect", "step", *COMMON).code == 255
    (tmp_path / "case/run_module_io_flags.txt").write_text("--input=4xf32=1")
    assert mlassay("bisect", "step", *COMMON).code == 255
    assert mlassay("bisect", "step", *COMMON, "--allow-unchecked").code == 0


def test_a_step_refuses_a_config_whose_build_it_cannot_vary(mlassay, tmp_path):
    write_case(tmp_path / "case")
    done = mlassay("bisect", "step", "case", "--config-files", "onnxruntime_cpu_default")
    assert (done.code, "nothing to vary" in done.output) == (255, True)


def test_a_first_build_with_a_broken_runtime_does_not_stop_the_runs(mlassay, builds, tmp_path):
    command = builds("", "", "")
    (tmp_path / "b0/iree-run-module").write_text(f"#!/bin/sh\n{CRASH}")
    shutil.rmtree(tmp_path / "b2")
    write_faulty_tools(tmp_path / "b2", runtime=CRASH)
    assert mlassay(*command).output.endswith("differs: b2\n")


@pytest.mark.slow
def test_an_interrupted_search_leaves_no_tool_and_repeats_no_step(mlassay, builds, tmp_path):
    command = builds(CRASH, "[ $calls = 1 ] && sleep 99", ": last")
    environment = os.environ | {"TEST_MARK": str(tmp_path)}
    with subprocess.Popen(mlassay_command(*command), cwd=tmp_path, env=environment) as search:
        while not (tmp_path / "b1/iree-compile.count").exists():
            assert search.poll() is None
            time.sleep(0.05)
        search.send_signal(signal.SIGTERM)
    assert (search.returncode, processes_marked(tmp_path)) == (2, [])
    crashes = tmp_path / "b0/iree-compile.count"
    assert mlassay(*command).output.endswith("differs: b1\n")
    assert crashes.read_text() == "\n"
    mlassay(*command)
    assert crashes.read_text() == "\n\n"  # A finished search is not remembered.
