"""A program whose first call is right, and whose second in the same process is not."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mlassay.backends.interface import Toolchains
from mlassay.backends.iree.tools import find_tool
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_under
from mlassay.config.configs import load_config
from mlassay.pipeline import stages
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from support import RIGHT, write_case, write_config, write_faulty_tools

pytestmark = pytest.mark.slow

ACCUMULATES = """\
util.global private mutable @sum = dense<0.0> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %old = util.global.load @sum : tensor<4xf32>
  %y = math.absf %x : tensor<4xf32>
  %new = arith.addf %old, %y : tensor<4xf32>
  util.global.store %new, @sum : tensor<4xf32>
  return %new : tensor<4xf32>
}
"""
HEADLINE = "compare failed on the second call: wrong numbers"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """IREE, except that it compiles the case into a program that never clears its sum."""
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "stale.mlir").write_text(ACCUMULATES)
    swap = f"""for word; do shift; case $word in *model.mlir) word={folder}/stale.mlir;; esac
    set -- "$@" "$word"; done"""
    tools = write_faulty_tools(folder / "build", compiler=swap)
    (tools / "iree-run-module").unlink()
    for name in ("iree-run-module", "iree-benchmark-module", "iree-dump-module"):
        (tools / name).symlink_to(find_tool(name, None))
    return tools


@pytest.fixture
def faulty(tmp_path, build):
    write_case(tmp_path / "abs")
    write_config(tmp_path / "cpu.json")
    return ["abs", "--config-files", "cpu.json", "--iree-bin-dir", build]


def test_it_is_red_and_its_command_and_reproducer_show_it(mlassay, faulty, tmp_path):
    done = mlassay("run", *faulty, "--repeat", 2)
    assert (done.code, done.record.failure.second_call) == (1, True)
    assert HEADLINE in done.output
    command = done.record.failure.command
    (written,) = map(Path, re.findall(r"--output=@(\S+\.npy)", command))
    written.unlink()
    subprocess.run(command, shell=True, check=True)
    assert np.load(written).tolist() == [2, 4, 6, 8]

    assert "mlassay repro" in done.record.triage_command
    mlassay("repro", *faulty, "--repeat", 2, "--to", "repro")
    script = f"PATH={faulty[-1]}:$PATH sh {tmp_path}/repro/repro.sh"
    code, printed = subprocess.getstatusoutput(script)
    assert code == 1
    assert "wrong numbers" in printed


def test_its_time_is_marked_as_that_of_wrong_output(mlassay, faulty, tmp_path):
    done = mlassay("bench", *faulty, "--budget", 0.1, "--results-file", "times.json")
    (benchmark,) = json.loads((tmp_path / "times.json").read_text())["benchmarks"]
    assert (done.code, benchmark["wrong"]) == (1, True)
    assert HEADLINE in done.output


def test_an_entry_for_it_is_not_called_stale(mlassay, faulty, tmp_path):
    write_config(tmp_path / "cpu.json", expected_run_failures=["abs"])
    assert mlassay("run", *faulty).record.outcome == "expected failure"


def test_a_plain_run_makes_a_cheap_second_call_until_that_has_passed(tmp_path, build, monkeypatch):
    monkeypatch.setattr(stages, "_SECOND_CALL_SHARE", 1000)  # However busy this machine is.
    config = load_config(write_config(tmp_path / "cpu.json"))
    seen = []
    for bin_dir in (build, build, None, None):
        toolchains = Toolchains({"--iree-bin-dir": bin_dir})
        workspace = Workspace(RunOptions(toolchains=toolchains))
        folder = tmp_path / "abs" if seen else write_case(tmp_path / "abs")
        (case,) = cases_under(folder, SuiteFinder([tmp_path], tmp_path), workspace.cache)
        record = Target(config, workspace).test(case)
        workspace.close(keep=False)
        seen.append((record.outcome, record.second_call_checked))
    assert seen == [("failed", False), ("failed", False), ("passed", True), ("passed", False)]


@pytest.mark.parametrize("resident", ["on", "off"])
def test_a_model_that_keeps_state_itself_is_not_blamed(mlassay, tmp_path, resident):
    write_case(tmp_path / "suite/plain")
    write_case(tmp_path / "suite/sum", RIGHT, ACCUMULATES)
    write_config(tmp_path / "cpu.json")
    options = ["--config-files", "cpu.json", "--repeat", 2, "--resident-runtime", resident]
    records = mlassay("run", "suite", *options).records
    assert (records["plain"].extent, records["plain"].second_call_checked) == ("verified", True)
    assert (records["sum"].outcome, records["sum"].extent) == ("passed", "ran unchecked")
    assert "keeps state" in records["sum"].unchecked[0]


def test_a_passed_second_call_is_made_again_with_other_inputs_or_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_SECOND_CALL_SHARE", 1000)
    config = load_config(write_config(tmp_path / "cpu.json"))
    folder = write_case(tmp_path / "abs", "--input=@x.npy\n--flagfile=more.txt\n")
    (more := folder / "more.txt").write_text("--expected_output=4xf32=1 2 3 4\n")

    def calls_twice(*x):
        np.save(folder / "x.npy", np.float32(x))
        workspace = Workspace(RunOptions())
        (case,) = cases_under(folder, SuiteFinder([tmp_path], tmp_path), workspace.cache)
        record = Target(config, workspace).test(case)
        workspace.close(keep=False)
        assert record.outcome == "passed"
        return record.second_call_checked

    assert [calls_twice(sign, 2, 3, 4) for sign in (1, 1, -1, -1)] == [True, False, True, False]
    more.write_text(more.read_text() + "--task_worker_spin_us=1\n")
    assert calls_twice(1, 2, 3, 4)
    monkeypatch.setenv("IREE_ANYTHING", "1")
    assert calls_twice(1, 2, 3, 4)
