"""Cases of several ONNX models that the host calls in turn, on ONNX Runtime and on MIGraphX."""

import json
import shutil

import numpy as np
import pytest
from onnx import helper

from backends.migraphx.conftest import installation  # noqa: F401
from backends.onnx_support import (
    TOLERANCES,
    X,
    edit_case,
    make_target,
    step_names,
    write_onnx_case,
)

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


def chained(first, second):
    """Give the second case the first one's input, and a call of its model."""
    (given,) = inputs = json.loads(first.file.read_text())["inputs"]
    if "file" in given:
        shutil.copy(first.folder / given["file"], second.folder)
    calls = [call("../first/model.onnx", given["name"], "a"), call("model.onnx", "a", "b")]
    return edit_case(second, lambda keys: keys.update(onnx=None, onnx_calls=calls, inputs=inputs))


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
    options = "--to", "out", "--dump-ir", "--config-files", target.config.path
    done = command("repro", case.folder, *options)
    assert (done.code, "wrong numbers" in done.out) == (0, True)
    if "migraphx" in target.config.path.read_text():  # Either model may be the one at fault.
        assert len(list((tmp_path / "out/ir").glob("passes*.txt"))) == 2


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
        ([START, call("absent.onnx", "v x", "v")], "absent.onnx"),
    ],
)
def test_calls_that_do_not_fit_are_the_cases_fault(tmp_path, calls, message):
    target = make_target(tmp_path, "onnxruntime", STACKS["onnxruntime"])
    record = target.test(write_loop(tmp_path, calls))
    assert (record.outcome, record.failure.kind) == ("error", "case fault")
    assert message in record.failure.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "weights", "value"),
    [
        (helper.make_node("Transpose", "x", "y"), {}, X.T),
        (helper.make_node("Slice", "xbe", "y"), {"b": [2, 4], "e": [3, 5]}, X[2:3, 4:5]),
        (helper.make_node("GatherND", "xi", "y"), {"i": [2, 4]}, X[2, 4]),
    ],
    ids=["transposed", "element", "scalar"],
)
def test_a_result_reaches_the_next_call_however_it_lies_in_memory(
    target, tmp_path, node, weights, value
):
    value, weights = np.array(value), {name: np.array(one) for name, one in weights.items()}
    negate = helper.make_node("Neg", "a", "b")
    first = write_onnx_case(tmp_path / "first", [node], {"x": X}, {"y": value}, weights)
    second = write_onnx_case(tmp_path / "second", [negate], {"a": value}, {"b": -value})
    record = target.test(chained(first, second))
    assert (record.failure, record.extent) == (None, "verified")


@pytest.mark.slow
@pytest.mark.usefixtures("installation")
@pytest.mark.parametrize("bound", [{}, {"max_relative_l2": {"*": 0.01}}])
def test_one_model_with_nothing_to_lower_is_no_fault(tmp_path, bound):
    rows, ids = helper.make_node("Gather", "ta", "b"), np.array([2, 0])
    same = helper.make_node("Abs", ["ids"], "y")
    tolerances = {"f32": TOLERANCES["f32"]} if bound else TOLERANCES
    first = write_onnx_case(tmp_path / "first", [same], {"ids": ids}, {"y": ids})
    second = write_onnx_case(
        tmp_path / "second", [rows], {"a": ids}, {"b": X[ids]}, {"t": X}, tolerances
    )
    target = make_target(tmp_path, "migraphx", {"target": "ref", "fp16": True, **bound})
    record = target.test(chained(first, second))
    assert (record.failure, record.outcome) == (None, "passed")
    assert "convert to f16" in step_names(record, "quantize")


def test_an_input_that_no_call_reads_is_the_cases_fault(tmp_path):
    def add_input(keys):
        keys["inputs"].append(keys["inputs"][0] | {"name": "guidance"})

    target = make_target(tmp_path, "onnxruntime", STACKS["onnxruntime"])
    record = target.test(edit_case(write_loop(tmp_path, [START, STEP, STEP]), add_input))
    assert (record.outcome, record.failure.kind) == ("error", "case fault")
    assert "no call reads the input 'guidance'" in record.failure.cause


def test_two_results_of_a_call_cannot_share_a_name(tmp_path):
    assert "'v' twice" in write_loop(tmp_path, [call("model.onnx", "x", "v v")]).problem
