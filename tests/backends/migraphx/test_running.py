"""Cases on MIGraphX's real `ref` target."""

import subprocess
import sys
from pathlib import Path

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
from mlassay.backends.migraphx.timing import fill_flags


def test_a_case_is_verified_and_its_phases_are_timed_apart(ref, tmp_path):
    target = ref(options={"cache_dir": tmp_path / "cache"})
    stack = target.probe()
    record, _ = target.test_with_attempt(embedding_case(tmp_path / "case"), second_call=True)
    assert (record.extent, record.second_call_checked) == ("verified", True)
    assert step_names(record, "compile") == ["parse", "compile", "save"]
    assert step_names(record, "run") == ["load", "run", "second call"]
    assert not any(step.cached for step in record.steps)
    assert stack.driver == "target ref"
    assert stack.compiler_version.startswith("2.")
    assert stack.details["binding"] in ("libmigraphx_c", "import migraphx")


def test_a_second_run_compiles_nothing_but_other_options_do(ref, tmp_path):
    case, options = embedding_case(tmp_path / "case"), {"cache_dir": tmp_path / "cache"}
    first, again, other = (
        ref(options, **section).test(case) for section in ({}, {}, {"fast_math": False})
    )
    assert all(step.cached for step in again.steps if step.stage == "compile")
    assert (again.extent, again.binary_sha256) == ("verified", first.binary_sha256)
    assert not any(step.cached for step in other.steps)


@pytest.mark.parametrize("check", ["loaded_and_fresh_agree", "buffers_go_through_the_device"])
def test_within_the_worker(installation, tmp_path, check):
    case = embedding_case(tmp_path / "case")
    (case.folder / "x.bin").write_bytes(X.tobytes())
    script = Path(__file__).with_name("within_worker.py")
    arguments = [check, case.folder, *installation.library_folders]
    done = subprocess.run(
        [*installation.loader, sys.executable, script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_results_are_matched_by_name_whatever_their_layout(ref, tmp_path):
    nodes = [
        helper.make_node("Transpose", ["x"], ["turned"]),
        helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        helper.make_node("Greater", ["x", "limit"], ["above"]),
        helper.make_node("Cast", ["above"], ["narrow"], to=TensorProto.BFLOAT16),
    ]
    limit = np.array(0.25, np.float32)
    outputs = {"turned": X.T, "top": np.array(X.max()), "above": limit < X}
    outputs["narrow"] = outputs["above"].astype(ml_dtypes.bfloat16)
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X, "limit": limit}, outputs)
    record = ref().test(edit_case(case, lambda document: document["outputs"].reverse()))
    assert record.extent == "verified", record.failure
    assert len(record.outputs) == 4


def test_wrong_numbers_fail(ref, tmp_path):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    record = ref().test(write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": X}))
    assert (record.outcome, record.failure.stage) == ("failed", "compare")


def test_a_refusal_has_a_plain_cause_and_a_command_that_repeats_it(ref, tmp_path):
    nodes = [helper.make_node("NoSuchOperator", ["x"], ["y"])]
    case, target = write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": X}), ref()
    fresh, cached = target.test(case).failure, target.test(case).failure
    assert (fresh.stage, fresh.kind) == ("compile", "diagnostic")
    assert fresh.cause == cached.cause == "Unknown operator: NoSuchOperator"
    pasted = subprocess.run(["sh", "-c", cached.command], capture_output=True, text=True)
    assert pasted.returncode == 1
    assert "NoSuchOperator" in pasted.stderr


@pytest.mark.slow
def test_a_hang_names_its_phase(ref, tmp_path):
    nodes = [
        helper.make_node("Expand", ["one", "size"], ["square"]),
        helper.make_node("MatMul", ["square", "square"], ["product"]),
        helper.make_node("ReduceMax", ["product"], ["y"], keepdims=0),
    ]
    one, weights = np.ones((1, 1), np.float32), {"size": np.array([4000, 4000])}
    case = write_onnx_case(tmp_path / "case", nodes, {"one": one}, {"y": one[0, 0]}, weights)
    assert ref({"skip_all_runs": True}).test(case).extent == "compiled"
    record = ref({"timeout": 2}).test(case)
    assert (record.outcome, record.failure.stage) == ("timeout", "run")
    assert record.failure.details.startswith("In run.")


def test_dynamic_dimensions_take_the_cases_sizes(ref, tmp_path):
    assert ref().test(relu_case(tmp_path / "case", dynamic=True)).extent == "verified"


def test_input_dims_compile_for_another_shape_which_the_case_cannot_run(ref, tmp_path):
    record = ref(input_dims={"x": [2, 16]}).test(relu_case(tmp_path / "case", dynamic=True))
    assert (record.outcome, record.extent) == ("error", "compiled")
    assert "'x' for [2, 16], but the case gives [8, 16]" in record.failure.cause


def test_the_saved_program_is_timed_and_the_driver_profiles_it_once(ref, tmp_path):
    target = ref()
    _, attempt = target.test_with_attempt(embedding_case(tmp_path / "case"))
    timing = target.backend.measure(attempt.job, attempt.program, attempt.invocation, 0.05)
    assert timing.timer == "a clock around program.run"
    assert timing.latencies_ms[0] > 0
    assert "ref::dot" in timing.kernels_ms
    assert fill_flags(attempt.invocation, attempt.program.parameters) == ["--fill1", "ids"]
    assert not attempt.measure(0.01).kernels_ms


def test_the_cases_own_inputs_are_timed(ref, tmp_path):
    def branch(*nodes):
        result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, X.shape)
        return helper.make_graph(nodes, "branch", [], [result])

    wide = np.eye(16, 512, dtype=np.float32)
    products = [("x", "wide"), ("a", "narrow")]
    costly = branch(*map(helper.make_node, ["MatMul"] * 2, products, [["a"], ["b"]]))
    cheap = branch(helper.make_node("Identity", ["x"], ["c"]))
    nodes = [
        helper.make_node("Greater", ["guidance", "least"], ["on"]),
        helper.make_node("If", ["on"], ["y"], then_branch=costly, else_branch=cheap),
    ]
    weights, times = {"wide": wide, "narrow": wide.T.copy(), "least": np.float32([2])}, []
    for guidance in (7.5, 1):
        inputs = {"x": X, "guidance": np.float32([guidance])}
        case = write_onnx_case(tmp_path / str(guidance), nodes, inputs, {"y": X}, weights)
        timing = ref().test_with_attempt(case)[1].measure(0.02)
        assert not timing.kernels_ms
        times.append(min(timing.latencies_ms))
    assert times[0] > 5 * times[1]  # The first does a thousand times the work.
