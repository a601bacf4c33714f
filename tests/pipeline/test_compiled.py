"""Compiling and running a case for its outputs alone."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from mlassay.backends.faults import StageError
from mlassay.backends.interface import Backend, Toolchains
from mlassay.backends.iree import runtime
from mlassay.backends.job import Job
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_at, cases_under
from mlassay.config.configs import load_config, load_configs
from mlassay.machine.gpus import Gpu
from mlassay.machine.leases import file_name
from mlassay.pipeline import stages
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
    real_compile = backend.compile
    monkeypatch.setattr(backend, "calls", partial(Backend.calls, backend))  # As a plug-in has it.

    def compile_on_gpu(job):
        with job.lease_gpu():
            held.append(is_held(lease))
        return real_compile(job)

    def run_on_gpu(*_):
        held.append(is_held(lease))
        return []

    monkeypatch.setattr(backend, "gpu", "vulkan")
    monkeypatch.setattr(backend, "compile", compile_on_gpu)
    monkeypatch.setattr(backend, "run", run_on_gpu)
    run(target, case)
    assert held == [True, True]
    assert not is_held(lease)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "residency"),
    [
        ("iree_cpu_default", "off"),
        ("iree_cpu_default", "on"),
        ("onnxruntime_cpu_default", "off"),
        ("pytorch_cpu_eager", "on"),
    ],
)
def test_both_calls_hold_the_device_and_no_comparison_does(
    config, residency, tmp_path, monkeypatch
):
    row = '{"op": "matmul", "dtype": "f32", "m": 2, "n": 3, "k": 4}'
    (tmp_path / "layers.json").write_text(
        f'{{"file_format": "mlassay_layers_v1", "layers": [{row}]}}'
    )
    workspace = Workspace(RunOptions(toolchains=Toolchains({"--resident-runtime": residency})))
    target = Target(*load_configs([config]), workspace)
    target.backend.gpu = "vulkan"
    lease = Path(os.environ["MLASSAY_LEASE_DIR"], file_name(Gpu("vulkan")))
    running, comparing = [], []
    real_note, real_compare = Job.note_step, stages.compare

    def note_step(job, *rest):
        if job.stage == "run":
            running.append(is_held(lease))
        return real_note(job, *rest)

    def compare(*arguments):
        comparing.append(is_held(lease))
        return real_compare(*arguments)

    monkeypatch.setattr(Job, "note_step", note_step)
    monkeypatch.setattr(stages, "compare", compare)
    record, _ = target.test_with_attempt(*cases_at(tmp_path), second_call=True)
    workspace.close(keep=False)
    assert record.extent == "verified"
    assert (set(running), comparing) == ({True}, [False, False])


def test_a_run_that_hangs_ends_at_the_deadline(target_and_case):
    folder = CHECKOUT / "tests/traps/hang/case"
    target, case = target_and_case(folder)
    with target.compiled(case):  # A cached compile takes none of the short deadline below.
        pass
    with pytest.raises(StageError) as raised:
        run(*target_and_case(folder, timeout=0.3))
    assert (raised.value.failure.stage, raised.value.failure.kind) == ("run", "timeout")


def test_a_back_end_that_takes_no_lease_gives_no_verdict(target_and_case, tmp_path, monkeypatch):
    target, case = target_and_case(write_case(tmp_path / "case"))
    target.backend.gpu = "vulkan"
    monkeypatch.setattr(target.backend, "calls", lambda *_: iter([[np.float32([1, 2, 3, 4])]]))
    record = target.test(case)
    assert (record.outcome, "job.lease_gpu()" in record.failure.cause) == ("error", True)


def test_a_device_that_gets_everything_wrong_is_retired(target_and_case, tmp_path, monkeypatch):
    target, case = target_and_case(write_case(tmp_path / "case"))
    target.backend.gpu = "vulkan"
    monkeypatch.setattr(runtime, "_read_result", lambda *_: np.zeros(4, np.float32))
    first, second = target.test(case), target.test(case)
    assert (first.outcome, second.outcome) == ("failed", "error")
    assert "gets a trivial module wrong" in second.failure.cause
