"""Lowering precision on MIGraphX's real `ref` target."""

import numpy as np
import pytest
from onnx import helper

from backends.onnx_support import (
    IDS,
    WEIGHT,
    X,
    edit_case,
    embedding_case,
    quantized_case,
    read_case,
    relu_case,
    step_names,
    write_onnx_case,
)
from mlassay.machine.facts import bundle_root
from mlassay.text.wording import tally

CALIBRATE = "calibrate and quantize to int8 (holds a compile of its own)"


@pytest.mark.parametrize(
    ("section", "steps", "least_error"),
    [
        ({"fp16": True}, ["convert to f16"], 1e-4),
        ({"bf16": True}, ["convert to bf16"], 1e-3),
        ({"fp16": True, "float_operators": ["dot"]}, ["convert to f16"], 1e-4),
        ({"int8": True}, [CALIBRATE], 2e-3),
        ({"int8": True, "fp16": True}, [CALIBRATE, "convert to f16"], 2e-3),
    ],
)
def test_each_precision_is_verified_and_shows_in_the_error(
    ref, tmp_path, section, steps, least_error
):
    record = ref(**section).test(embedding_case(tmp_path / "case"))
    assert record.extent == "verified", record.failure
    assert step_names(record, "quantize") == steps
    assert record.outputs[0].relative_l2 > least_error


def test_the_users_samples_set_the_ranges(ref, tmp_path):
    case, target = embedding_case(tmp_path / "case"), ref(int8=True, calibration={"files": "*.npz"})
    np.savez(tmp_path / "sample.npz", x=X, ids=IDS)
    assert target.test(case).extent == "verified"
    np.savez(tmp_path / "sample.npz", x=X * 1000, ids=IDS)
    assert target.test(case).failure.kind == "wrong output"


@pytest.mark.slow
def test_a_tolerance_that_the_case_lacks_is_derived(ref, tmp_path):
    bf16, own = ref(bf16=True), {"atol": 1e-5}
    assert not bf16.takes(embedding_case(tmp_path / "by hand", tolerances={"f32": own}))
    derived = embedding_case(tmp_path / "case", tolerances={"f32": own | {"basis": "So."}})
    bundled = read_case(bundle_root() / "suites/quantization/float/matmul")
    for record, least_error in ((bf16.test(derived), 1e-3), (ref(fp8=True).test(bundled), 2e-2)):
        assert record.extent == "verified", record.failure
        assert record.outputs[0].relative_l2 > least_error


@pytest.mark.slow
def test_a_derived_tolerance_follows_the_users_samples(ref, tmp_path):
    case = embedding_case(tmp_path / "case", tolerances={"f32": {"atol": 1e-5, "basis": "So."}})
    target = ref(fp8=True, calibration={"files": "*.npz"})
    np.savez(tmp_path / "sample.npz", x=X / 4, ids=IDS)  # The test's own values are clipped.
    record = target.test(case)
    assert (record.outcome, record.outputs[0].relative_l2 > 0.2) == ("passed", True)
    assert record.extent == "ran unchecked"


def test_calibrating_is_no_part_of_the_compile_time(ref, tmp_path):
    target = ref(int8=True, calibration={"samples": 5})
    record = target.test(embedding_case(tmp_path / "case"))
    cpu = {step.name: step.cpu_seconds for step in record.steps if step.stage == "quantize"}
    compiling = sum(step.cpu_seconds for step in record.steps if step.stage == "compile")
    assert cpu[CALIBRATE] > 0
    assert record.figures["compile_cpu_seconds"] == pytest.approx(compiling, abs=1e-3)


def test_a_sample_that_lacks_an_input_is_an_error_that_names_it(ref, tmp_path):
    np.savez(tmp_path / "sample.npz", x=X)
    record = ref(int8=True, calibration={"files": "*.npz"}).test(embedding_case(tmp_path / "case"))
    assert (record.outcome, record.failure.stage) == ("error", "quantize")
    assert "sample.npz lacks the input 'ids'" in record.failure.cause


def test_a_product_that_is_left_in_floats_fails_the_quantize_stage(ref, tmp_path):
    # MIGraphX folds the product of two constants before it quantizes.
    nodes = [
        helper.make_node("MatMul", ["w", "turned"], ["product"]),
        helper.make_node("ReduceMax", ["product"], ["top"]),
        helper.make_node("Add", ["x", "top"], ["y"]),
    ]
    outputs, weights = {"y": X + (WEIGHT @ WEIGHT.T).max()}, {"w": WEIGHT, "turned": WEIGHT.T}
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X}, outputs, weights)
    record = ref(int8=True).test(case)
    assert (record.outcome, record.failure.stage) == ("failed", "quantize")
    assert record.failure.cause == "no operator was lowered to int8"


@pytest.mark.parametrize("section", [{"int8": True}, {"fp16": True, "float_operators": ["dot"]}])
def test_nothing_to_lower_is_not_the_compilers_fault(ref, tmp_path, section):
    record = ref(**section).test(relu_case(tmp_path / "case"))
    assert (record.outcome, record.failure.stage) == ("error", "quantize")
    assert "nothing to lower" in record.failure.cause


def test_a_quantized_model_is_not_quantized_again(ref, tmp_path):
    record = ref(int8=True).test(quantized_case(tmp_path / "case"))
    assert record.extent == "verified"
    assert step_names(record, "quantize") == ["none: quantized already"]


def test_a_model_that_is_f16_already_keeps_its_f32_parts(ref, tmp_path):
    case = edit_case(embedding_case(tmp_path / "case"), lambda it: it.update(precision="f16"))
    record = ref(fp16=True).test(case)
    assert step_names(record, "quantize") == ["none: f16 already"]
    assert record.outputs[0].relative_l2 < 1e-6


@pytest.mark.parametrize("offset", [0, 1])
def test_a_program_that_cannot_be_loaded_still_has_its_numbers_tested(ref, tmp_path, offset):
    codes = np.arange(-8, 8, dtype=np.int8).reshape(4, 4)
    nodes = [helper.make_node("MatMulInteger", ["a", "a"], ["y"])]
    product = codes.astype(np.int32) @ codes + offset
    record = ref().test(write_onnx_case(tmp_path / "case", nodes, {"a": codes}, {"y": product}))
    assert record.outcome == "failed"
    assert "cannot be loaded" in record.warnings[0]
    if offset:
        assert (record.failure.cause, record.extent) == ("wrong integers", "compiled")
    else:
        assert "Operator not found" in record.failure.cause
        assert tally([record]) == "1 failed (1 with verified numbers)"


@pytest.mark.slow
def test_the_floats_of_a_quantized_model_are_lowered_and_checked(ref):
    case = read_case(bundle_root() / "suites/quantization/qdq_matmul/int8_int8")
    own, lowered = ref().test(case), ref(int8=True, fp16=True).test(case)
    assert (own.outcome, lowered.outcome) == ("passed", "passed"), lowered.failure
    assert step_names(lowered, "quantize") == ["none: quantized already", "convert to f16"]
    assert lowered.outputs[0].relative_l2 > own.outputs[0].relative_l2
