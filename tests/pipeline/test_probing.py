"""A config's probe, before the tests and again after a failure."""

import shutil

import pytest

from harness import run_cases
from mlassay.backends.iree.backend import IreeBackend
from mlassay.errors import UnfitError
from mlassay.process.running import Command
from support import CHECKOUT, CPU_FLAGS, write_case, write_config, write_faulty_tools


@pytest.mark.slow
def test_a_remote_cache_that_is_down_does_not_make_a_config_unfit(tmp_path):
    (tmp_path / "blocked").touch()
    case, config = write_case(tmp_path / "case"), write_config(tmp_path / "c.json")
    caches = {"cache_dir": tmp_path / "cache", "remote_cache": f"{tmp_path}/blocked/shared"}
    (record,) = run_cases(case, config, **caches)
    assert record.extent == "verified"
    assert "the remote cache cannot be read" in record.warnings[0]


def test_a_tool_that_crashes_in_any_back_ends_probe_makes_the_config_unfit(tmp_path, monkeypatch):
    def probe(_backend, job, _cases, *, run):
        job.run_tool("tool", Command(["sh", "-c", "kill -SEGV $$"], tmp_path))

    monkeypatch.setattr(IreeBackend, "probe", probe)
    with pytest.raises(UnfitError, match=r"tool crashed \(SIGSEGV\)"):
        run_cases(write_case(tmp_path / "case"), write_config(tmp_path / "c.json"))


@pytest.mark.slow
def test_a_worker_probes_again_with_the_files_that_lie_beside_the_cases(mlassay, tmp_path):
    case = write_case(tmp_path / "suite/case")
    shutil.copy(CHECKOUT / "tests/backends/iree/matmul_spec.mlir", case / "my_spec.mlir")
    flags = [*CPU_FLAGS, "--iree-codegen-tuning-spec-path=my_spec.mlir"]
    write_config(tmp_path / "c.json", iree_compile_flags=flags, expected_run_failures=["case"])
    write_faulty_tools(tmp_path / "bin", runtime="kill -SEGV $$")
    done = mlassay("run", "suite", "--config-files", "c.json", "--iree-bin-dir=bin", "-n1")
    assert (done.record.outcome, done.record.failure.kind) == ("expected failure", "crash")
