"""Compiling and running a case for its outputs alone."""

import os
from pathlib import Path

import pytest

from mlassay.backends.faults import StageError
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_under
from mlassay.config.configs import load_config
from mlassay.machine.gpus import Gpu
from mlassay.machine.leases import file_name
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.storage.files import is_held
from support import CHECKOUT, UNCOMPILABLE, WRONG, write_case, write_config


@pytest.fixture
def target_and_case(tmp_path):
    def make(folder, **options):
        workspace = Workspace(RunOptions(**options))
        (case,) = cases_under(folder, SuiteFinder([folder], Path.cwd()), workspace.cache)
        return Target(load_config(write_config(tmp_path / "c.json")), workspace), case

    return make


def run(target, case):
    with target.compiled(case) as attempt:
        return attempt.run(case.load_invocation(attempt.job.files)), attempt.job.steps


def test_outputs_come_back_uncompared_and_the_program_is_cached(target_and_case, tmp_path):
    target, case = target_and_case(write_case(tmp_path / "case", WRONG))
    run(target, case)
    (output,), steps = run(target, case)
    assert output.tolist() == [1, 2, 3, 4]
    assert [step.cached for step in steps if step.stage == "compile"] == [True]
    assert not list(target.workspace.folder.glob("case-*"))


def test_a_failed_compile_raises_its_failure(target_and_case, tmp_path):
    with pytest.raises(StageError) as raised:
        run(*target_and_case(write_case(tmp_path / "case", source=UNCOMPILABLE)))
    assert (raised.value.failure.stage, raised.value.failure.kind) == ("compile", "diagnostic")


def test_the_device_is_leased_while_it_is_used(target_and_case, tmp_path, monkeypatch):
    target, case = target_and_case(write_case(tmp_path / "case"))
    lease = Path(os.environ["MLASSAY_LEASE_DIR"], file_name(Gpu("vulkan")))
    backend, held = target.backend, []
    real_compile, real_run = backend.compile, backend.run

    def compile_on_gpu(job):
        with job.lease_gpu():
            held.append(is_held(lease))
        return real_compile(job)

    def run_on_gpu(*arguments):
        held.append(is_held(lease))
        return real_run(*arguments)

    monkeypatch.setattr(backend, "gpu", "vulkan")
    monkeypatch.setattr(backend, "compile", compile_on_gpu)
    monkeypatch.setattr(backend, "run", run_on_gpu)
    run(target, case)
    assert held == [True, True]
    assert not is_held(lease)


def test_a_run_that_hangs_ends_at_the_deadline(target_and_case):
    folder = CHECKOUT / "tests/traps/hang/case"
    target, case = target_and_case(folder)
    with target.compiled(case):  # A cached compile takes none of the short deadline below.
        pass
    with pytest.raises(StageError) as raised:
        run(*target_and_case(folder, timeout=0.3))
    assert (raised.value.failure.stage, raised.value.failure.kind) == ("run", "timeout")
