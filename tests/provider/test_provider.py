"""What mlassay makes of the real MIGraphX provider. See conftest.py for what stands in."""

import numpy as np
import pytest
from onnx import helper

from backends.onnx_support import WEIGHT, X, edit_case, read_case, relu_case, write_onnx_case
from backends.test_linking import START, STEP, write_loop
from mlassay.errors import NoDeviceError, UnfitError
from support import CHECKOUT

SECOND_DIE = "GPU-00000000000000a1"


@pytest.mark.parametrize("config", ["onnxruntime_gfx90a_default", "onnxruntime_gfx90a_int8"])
def test_the_bundled_configs_verify_a_model_on_the_provider(provider, config):
    target = provider(config)
    stack = target.probe()
    assert (stack.device, stack.driver) == (
        "A stand-in, gfx90a",
        "MIGraphXExecutionProvider, HIP 7.2",
    )
    record = target.test(read_case(CHECKOUT / "suites/quantization/float/matmul"))
    assert (record.outcome, record.extent) == ("passed", "verified")
    assert not any("CPU" in warning for warning in record.warnings)


def test_the_prompt_encoders_isnan_may_fall_back(provider, tmp_path):
    nodes = [
        helper.make_node("IsNaN", ["x"], ["bad"]),
        helper.make_node("Where", ["bad", "zero", "x"], ["safe"]),
        helper.make_node("MatMul", ["safe", "w"], ["y"]),
    ]
    weights = {"zero": np.float32(0), "w": WEIGHT}
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": X @ WEIGHT}, weights)
    record = provider().test(case)
    assert record.extent == "verified"
    assert "run on the CPU: IsNaN" in record.warnings[0]


def test_a_refusal_has_migraphxs_reason(provider, tmp_path):
    nodes = [helper.make_node("Trilu", ["x", "k"], ["y"])]
    case = write_onnx_case(
        tmp_path / "case", nodes, {"x": X, "k": np.array(1)}, {"y": np.triu(X, 1)}
    )
    failure = provider().test(case).failure
    assert failure.cause.startswith("MIGraphX: PARSE_TRILU")


def test_the_providers_fp16_is_held_to_a_proven_f16_tolerance(provider, tmp_path):
    def case(name, atol):
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        tolerances = {"f32": {"atol": 1e-5}, "f16": {"atol": atol}}
        data = {"x": X}, {"y": X @ WEIGHT}, {"w": WEIGHT}
        return write_onnx_case(tmp_path / name, nodes, *data, tolerances)

    target = provider(migraphx_fp16_enable=True)
    record = target.test(tight := case("tight", 0.02))
    assert (record.extent, record.outputs[0].relative_l2 > 1e-4) == ("verified", True)
    assert "a 5% scale would pass" in target.test(case("loose", 0.5)).unchecked[0]
    # What a model in f16 keeps in f32 stays so, as its tolerance assumes.
    record = target.test(edit_case(tight, lambda it: it.update(precision="f16")))
    assert record.outputs[0].relative_l2 < 1e-6


def test_migraphxs_own_recording_does_not_verify_its_provider(provider, tmp_path):
    case = relu_case(tmp_path / "case")
    case = edit_case(case, lambda it: it["outputs"][0].update(recorded_by="migraphx"))
    assert "from migraphx alone" in provider().test(case).unchecked[0]


def test_the_providers_own_int8_is_blamed_and_not_the_device(provider):
    with pytest.raises(UnfitError, match="calibration table has no effect") as raised:
        provider(migraphx_int8_enable=True).probe()
    assert not isinstance(raised.value, NoDeviceError)


def test_device_id_leases_that_die_and_a_launcher_is_shown_only_that_one(provider, tmp_path):
    case = relu_case(tmp_path / "case")
    record = provider(device_id=1).test(case)
    assert (record.extent, record.leased_device) == ("verified", f"hip-{SECOND_DIE}")

    # Like a container's, this launcher passes on no variables. It notes its arguments.
    script = f'echo "$*" >> {tmp_path}/calls; exec env -i ROCM_PATH="$ROCM_PATH" "$@"'
    record = provider(launcher=["sh", "-c", script, "-"], device_id=1).test(case)
    assert (record.extent, record.leased_device) == ("verified", f"hip-{SECOND_DIE}")
    _describe, compiling, running = (tmp_path / "calls").read_text().splitlines()
    for call in (compiling, running):
        assert f"ROCR_VISIBLE_DEVICES={SECOND_DIE} HIP_VISIBLE_DEVICES=0" in call
        assert '"device_id": "0"' in call


def test_each_model_of_a_loop_gets_a_program_of_its_own(provider, tmp_path):
    record = provider().test(write_loop(tmp_path, [START, STEP, STEP]))
    assert (record.outcome, record.extent) == ("passed", "verified")
