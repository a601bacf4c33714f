"""Cases of several ONNX models that the host calls in turn, on ONNX Runtime and on MIGraphX."""

import shutil

import numpy as np
import pytest
from onnx import helper

from backends.migraphx.conftest import installation  # noqa: F401
from backends.onnx_support import X, edit_case, make_target, step_names, write_onnx_case

STACKS = {"onnxruntime": {"providers": ["CPUExecutionProvider"]}, "migraphx": {"target": "ref"}}


def call(model, inputs, outputs):
    return {"model": model, "inputs": inputs.split(), "outputs": outputs.split()}


START, STEP = call("model.onnx", "x", "v"), call("step.onnx", "v x", "v")


def write_loop(tmp_path, calls):
    """With `START` and then `STEP` twice, v = -x and twice v = v - x."""
    subtract, negate = helper.make_node("Sub", ["a", "b"], ["c"]), helper.make_node("Neg", "x", "y")
    step = write_onnx_case(tmp_path / "step", [subtract], {"a": X, "b": X}, {"c": X})
    case = write_onnx_case(tmp_path / "case", [negate], {"x": X}, {"y": np.float32(-3) * X})
    shutil.copy(step.folder / "model.onnx", case.folder / "step.onnx")

    def link(document):
        document.update(onnx=None, onnx_calls=calls)
        document["outputs"][0]["name"] = "v"

    return edit_case(case, link)


@pytest.fixture(params=STACKS)
def target(request, tmp_path):
    if request.param == "migraphx":
        request.getfixturevalue("installation")
    return make_target(tmp_path, request.param, STACKS[request.param], options={"repeat": 2})


@pytest.mark.slow
def test_a_loop_compiles_each_model_once_and_is_verified_and_timed(target, tmp_path):
    case = write_loop(tmp_path, [START, STEP, STEP])
    record = target.test(case)
    assert (record.extent, record.second_call_checked) == ("verified", True)
    assert sum(name.endswith("compile") for name in step_names(record, "compile")) == 2
    with target.compiled(case) as attempt:
        job = attempt.job
        timing = target.backend.measure(job, attempt.program, case.load_invocation(job.files), 0.01)
    assert min(timing.latencies_ms) > 0


@pytest.mark.slow
def test_a_loop_that_is_a_step_short_is_wrong_in_its_reproducer_too(target, command, tmp_path):
    case = write_loop(tmp_path, [START, STEP])
    done = command("repro", case.folder, "--to", "out", "--config-files", target.config.path)
    assert (done.code, "wrong numbers" in done.out) == (0, True)


def test_other_calls_of_the_same_models_are_another_program(tmp_path):
    target, digests = make_target(tmp_path, "onnxruntime", STACKS["onnxruntime"]), set()
    for steps in (1, 2):
        with target.compiled(write_loop(tmp_path / str(steps), [START, *[STEP] * steps])) as made:
            digests.add(made.program.digests)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([STEP], "'v', which is not yet a tensor"),
        ([START, call("step.onnx", "v", "v")], "must name one value for each"),
        ([START, call("step.onnx", "v x", "w")], "'v'"),
    ],
)
def test_calls_that_do_not_fit_are_the_cases_fault(tmp_path, calls, message):
    target = make_target(tmp_path, "onnxruntime", STACKS["onnxruntime"])
    record = target.test(write_loop(tmp_path, calls))
    assert (record.outcome, record.failure.kind) == ("error", "case fault")
    assert message in record.failure.cause
