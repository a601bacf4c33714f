"""Cases on the real ONNX Runtime."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from backends.onnx_support import (
    X,
    edit_case,
    embedding_case,
    relu_case,
    step_names,
    write_onnx_case,
)
from mlassay.backends.interface import Reproducer
from mlassay.pipeline.verification import UNCHECKED_STATE


def test_a_case_is_verified_and_a_second_run_compiles_nothing(ort, tmp_path):
    target, case = ort({"cache_dir": tmp_path / "cache"}), embedding_case(tmp_path / "case")
    assert target.probe().driver == "CPUExecutionProvider"
    first, second = target.test(case), target.test(case)
    assert (first.extent, second.extent) == ("verified", "verified")
    assert step_names(first, "compile") == ["parse and compile"]
    assert step_names(first, "run")[:2] == ["load", "run"]
    assert not any(step.cached for step in first.steps)
    assert all(step.cached for step in second.steps if step.stage == "compile")


def test_a_second_call_that_differs_is_red_unless_the_model_draws_numbers(
    ort, tmp_path, monkeypatch
):
    nodes = [helper.make_node("RandomUniformLike", ["x"], ["y"], seed=1.0)]
    target, case = ort({"repeat": 2}), write_onnx_case(tmp_path / "a", nodes, {"x": X}, {"y": X})
    with target.compiled(case) as attempt:
        (first,) = attempt.run(case.load_invocation(attempt.job.files))
    case = write_onnx_case(tmp_path / "b", nodes, {"x": X}, {"y": first})
    assert target.test(case).unchecked == [UNCHECKED_STATE]

    monkeypatch.setattr("mlassay.pipeline.stages.may_keep_state", lambda *_: False)
    record, attempt = target.test_with_attempt(case)
    assert (record.outcome, record.failure.second_call) == ("failed", True)
    reproducer = Reproducer(tmp_path / "repro")
    target.backend.reproduce(attempt.job, reproducer, attempt.invocation)
    script = "\n".join(command for _, command in reproducer.commands)
    subprocess.run(
        f"PYTHON={sys.executable}\n{script}", shell=True, cwd=reproducer.folder, check=True
    )
    assert (reproducer.folder / reproducer.results[0]).read_bytes() != first.tobytes()


def test_other_session_options_make_another_program(ort, tmp_path):
    case = relu_case(tmp_path / "case")
    sections = {}, {"graph_optimization": "none"}, {"threads": 1}
    assert len({ort(**section).test(case).binary_sha256 for section in sections}) == 3


def test_types_that_numpy_lacks_go_in_and_come_out(ort, tmp_path):
    nodes = [
        helper.make_node("DequantizeLinear", ["packed", "scale"], ["wide"]),
        helper.make_node("Cast", ["wide"], ["narrow"], to=TensorProto.BFLOAT16),
    ]
    packed = np.array([-8, 7, 1, 0, -3], ml_dtypes.int4)
    outputs = {"narrow": (packed.astype(np.float32) * 2).astype(ml_dtypes.bfloat16)}
    inputs = {"packed": packed, "scale": np.array(2, np.float32)}
    assert (
        ort().test(write_onnx_case(tmp_path / "case", nodes, inputs, outputs)).extent == "verified"
    )


def test_a_refusal_is_a_compile_failure_without_paths(ort, tmp_path):
    nodes = [helper.make_node("NoSuchOperator", ["x"], ["y"])]
    failure = ort().test(write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": X})).failure
    assert (failure.stage, failure.kind) == ("compile", "diagnostic")
    assert "NoSuchOperator" in failure.cause
    assert "/" not in failure.cause


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda case: case["inputs"].pop(), "lacks the model's input 'ids'"),
        (lambda case: case["inputs"][0].update(shape=[4, 16]), "gives 'x' as 4x16xf32"),
        (lambda case: case["outputs"][0].update(name="Y"), "did you mean 'y'"),
    ],
)
def test_a_case_that_misfits_its_model_is_an_error(ort, tmp_path, edit, message):
    record = ort().test(edit_case(embedding_case(tmp_path / "case"), edit))
    assert record.outcome == "error"
    assert message in record.failure.cause


def test_the_worker_runs_under_another_python(ort, tmp_path):
    target = ort(python=sys.executable, launcher=["env"], int8={})
    record, attempt = target.test_with_attempt(embedding_case(tmp_path / "case"))
    assert record.extent == "verified"
    assert "worker.pyz" in attempt.job.last_command


def test_timing_gives_samples_and_kernels(ort, tmp_path):
    target = ort()
    _, attempt = target.test_with_attempt(embedding_case(tmp_path / "case"))
    timing = target.backend.measure(attempt.job, attempt.program, attempt.invocation, 0.02)
    assert min(timing.latencies_ms) > 0
    assert {"Gather", "MatMul"} <= timing.kernels_ms.keys()


@pytest.mark.slow
def test_a_reproducer_finds_an_output_that_follows_one_without_a_reference(mlassay, tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["unchecked"]), helper.make_node("Abs", ["x"], ["y"])]
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"unchecked": -X, "y": X})
    edit_case(case, lambda document: document["outputs"].pop(0))
    done = mlassay("repro", "case", "--to", "out", "--config-files", "onnxruntime_cpu_default")
    assert done.code == 0, done.output
    script = subprocess.run(
        [tmp_path / "out/repro.sh"],
        env={"PATH": os.defpath, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert f"wrong numbers: {(X < 0).sum()} of {X.size}" in script.stdout, script.stderr
