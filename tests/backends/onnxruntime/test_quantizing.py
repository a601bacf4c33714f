"""Static int8 on the real ONNX Runtime, and the rules that it shares with MIGraphX."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from backends.onnx_support import (
    IDS,
    WEIGHT,
    X,
    embedding_case,
    quantized_case,
    relu_case,
    step_names,
    write_onnx_case,
    write_section,
)
from mlassay.backends.onnxruntime.int8 import TABLE_FILES, read_table
from mlassay.backends.quantization import accepts
from mlassay.backends.workers.serving import Log
from mlassay.cases.calibration import Calibration, calibration_samples
from mlassay.cases.case import FileFinder
from mlassay.config.configs import load_config
from mlassay.errors import BadFileError, UnfitError
from mlassay.records import Results
from mlassay.report.summary import render_summary
from mlassay.storage.cache import Cache


def samples_of(case, **calibration):
    files = FileFinder(case, Cache(case.folder.parent / "cache"))
    return calibration_samples(Calibration(**calibration), files, case.folder.parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    "int8", [{}, {"activations": "uint8", "symmetric": False, "per_channel": True}]
)
def test_a_quantized_model_is_made_and_verified(ort, tmp_path, int8):
    case = embedding_case(tmp_path / "case")
    before = sorted(case.folder.iterdir())
    target = ort(int8=int8)
    record, attempt = target.test_with_attempt(case)
    assert record.extent == "verified", record.failure
    assert record.outputs[0].relative_l2 > 2e-3
    assert {"compile for calibrating", "calibrate"} < set(step_names(record, "quantize"))
    made = {node.op_type for node in onnx.load(attempt.program.files[0]).graph.node}
    assert {"QuantizeLinear", "DequantizeLinear"} <= made
    assert sorted(case.folder.iterdir()) == before


def test_external_weights_are_quantized_too(ort, tmp_path):
    nodes, weight = [helper.make_node("MatMul", ["x", "w"], ["y"])], np.tile(WEIGHT, 512)
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": X @ weight}, {"w": weight})
    path = case.folder / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    record = ort(int8={}).test(case)
    assert record.extent == "verified", record.failure
    assert weight.size < record.binary_bytes < weight.nbytes


def test_written_tables_agree_and_each_can_stand_in_for_calibration(ort, tmp_path):
    case = embedding_case(tmp_path / "case")
    calibrated = ort(int8={}, write_tables_to="tables").test(case)
    limits = [read_table(tmp_path / "tables" / case.name / name).limits for name in TABLE_FILES]
    assert limits[0].keys() == {"sum", "y"}
    assert limits[0] == pytest.approx(limits[1]) == limits[2]
    record = ort(int8={"table": "tables/{case}/calibration.flatbuffers"}).test(case)
    assert step_names(record, "quantize") == ["parse", "quantize to int8"]
    assert record.outputs == calibrated.outputs


def test_a_table_is_replaced_unless_it_was_edited(ort, tmp_path):
    case = embedding_case(tmp_path / "case")
    table = tmp_path / "tables" / case.name / "calibration.cache"
    ort(int8={}, write_tables_to="tables", calibration={"samples": 1}).test(case)
    first, target = table.read_text(), ort(int8={}, write_tables_to="tables")
    assert not target.test(case).warnings
    assert table.read_text() != first
    table.write_text("sum 1.25\ny 4\n")
    (warning,) = target.test(case).warnings
    assert "are kept" in warning
    assert table.read_text() == "sum 1.25\ny 4\n"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_sample_may_have_a_type_that_numpy_lacks(tmp_path, dtype):
    nodes, values = [helper.make_node("Identity", ["a"], ["y"])], X.astype(dtype)
    case = write_onnx_case(tmp_path / "case", nodes, {"a": values}, {"y": values})
    np.savez(tmp_path / "sample.npz", a=values)
    (sample,) = samples_of(case, files="*.npz")
    assert (sample["a"].dtype, sample["a"].tobytes()) == (values.dtype, values.tobytes())


def test_a_table_holds_the_magnitude_of_a_range_that_is_mostly_negative(ort, tmp_path):
    case = embedding_case(tmp_path / "case")
    np.savez(tmp_path / "sample.npz", x=X - 10, ids=IDS)
    ort(int8={}, calibration={"files": "*.npz"}, write_tables_to="tables").test(case)
    assert read_table(tmp_path / "tables" / case.name / TABLE_FILES[0]).limits["sum"] > 10


def test_a_tensorrt_table_sets_the_scales_and_must_be_whole(ort, tmp_path):
    case, target = embedding_case(tmp_path / "case"), ort(int8={"table": "trt.cache"})
    table = tmp_path / "trt.cache"
    table.write_text("TRT-8601-MinMaxCalibration\nsum: 3c800000\ny: 3d000000\n")
    _, attempt = target.test_with_attempt(case)
    constants = onnx.load(attempt.program.files[0]).graph.initializer
    scales = {item.name: onnx.numpy_helper.to_array(item) for item in constants}
    assert (scales["sum_scale"], scales["y_scale"]) == (1 / 64, 1 / 32)
    table.write_text("TRT-8601-MinMaxCalibration\ny: 3d000000\n")
    record = target.test(case)
    assert (record.outcome, record.failure.stage) == ("error", "quantize")
    assert record.failure.cause.endswith("tensors: sum")


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [{"method": "percentile", "percentile": 99}, {"method": "entropy"}]
)
def test_a_calibration_method_clips_an_outlier(ort, tmp_path, method):
    case, values = embedding_case(tmp_path / "case"), X.copy()
    values[0, 0] = 20
    for index, x in enumerate([values, X, -X]):
        np.savez(tmp_path / f"{index}.npz", x=x, ids=IDS)
    limits = []
    for calibration in ({}, method):
        ort(int8={}, calibration={"files": "*.npz", **calibration}, write_tables_to="t").test(case)
        limits.append(read_table(tmp_path / "t" / case.name / TABLE_FILES[0]).limits["sum"])
    assert limits[0] > 19
    assert 1 < limits[1] < 12


@pytest.mark.parametrize("method", ["min_max", "percentile"])
def test_an_f16_model_gets_an_opset_whose_quantizers_take_f16(ort, tmp_path, method):
    nodes, x, weight = [helper.make_node("MatMul", ["a", "w"], ["y"])], X.astype("f2"), WEIGHT
    outputs, weights = {"y": (X @ weight).astype("f2")}, {"w": weight.astype("f2")}
    case = write_onnx_case(tmp_path / "case", nodes, {"a": x}, outputs, weights)
    model = onnx.load(case.folder / "model.onnx")
    model.opset_import[0].version = 18
    onnx.save(model, case.folder / "model.onnx")
    record = ort(int8={}, calibration={"method": method}).test(case)
    assert record.extent == "verified", record.failure


def test_a_float_node_must_exist_and_holds_for_its_case_alone(ort, tmp_path):
    target = ort(int8={}, float_nodes={"b*t": ["projet"]})
    assert target.test(embedding_case(tmp_path / "other")).extent == "verified"
    record = target.test(embedding_case(tmp_path / "bert"))
    assert record.outcome == "error"
    assert "'float_nodes' names 'projet'" in record.failure.cause


@pytest.mark.parametrize(
    ("stack", "section", "message"),
    [
        ("migraphx", {"float_nodes": {"a": ["b"]}}, "cannot exclude single nodes"),
        ("migraphx", {"calibration": {"method": "entropy"}}, "only by the method 'min_max'"),
        ("migraphx", {"int8": False, "max_relative_l2": {"a": 0.1}}, "lowers precision"),
        ("onnxruntime", {"max_relative_l2": {"a": 20}}, "less than 1"),
        ("onnxruntime", {"calibration": {"percentile": 99}}, "no effect without the method"),
        ("onnxruntime", {"int8": None, "float_nodes": {"a": ["b"]}}, "'int8' selects"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused(tmp_path, stack, section, message):
    base = {"target": "ref", "int8": True}
    if stack == "onnxruntime":
        base = {"providers": ["CPUExecutionProvider"], "int8": {}}
    with pytest.raises(BadFileError, match=message):
        load_config(write_section(tmp_path, stack, base | section))


def test_the_summary_shows_each_phase_with_its_memory_and_device(ort, tmp_path):
    record = ort(int8={}).test(embedding_case(tmp_path / "case"))
    now = record.started
    results = Results(file_format="mlassay_results_v1", started=now, seconds=1, records=[record])
    rows = render_summary(results).splitlines()
    for phase in ("calibrate", "quantize to int8", "parse and compile", "load"):
        assert any(
            re.search(rf"\| {phase}.* \| CPU \| .*s.* \| [\d.]+ MiB \|", row) for row in rows
        )


def test_a_phase_does_not_inherit_the_peak_memory_of_the_one_before(tmp_path):
    log = Log(tmp_path / "log")
    with log.phase("quantize", "large"):
        np.ones(64 << 20, np.uint8)
    with log.phase("compile", "small", on_gpu=True):
        pass
    _, large, start, small = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert large["peak_memory_bytes"] - small["peak_memory_bytes"] > 50 << 20
    assert start["device"] == "GPU"


def test_a_missing_table_stops_the_run(ort):
    with pytest.raises((BadFileError, UnfitError), match=r"absent\.cache"):
        ort(int8={"table": "absent.cache"}).probe()


def test_nothing_to_quantize_is_an_error_and_a_quantized_model_runs_as_it_is(ort, tmp_path):
    target = ort(int8={})
    record = target.test(relu_case(tmp_path / "relu"))
    assert (record.outcome, record.failure.stage) == ("error", "quantize")
    record = target.test(quantized_case(tmp_path / "quantized"))
    assert record.extent == "verified"
    assert step_names(record, "quantize") == ["none: quantized already"]


def test_calibrating_on_the_tests_own_input_is_shown(ort, tmp_path):
    nodes = [helper.make_node("MatMul", ["a", "w"], ["y"])]
    case = write_onnx_case(tmp_path / "case", nodes, {"a": X}, {"y": X @ WEIGHT}, {"w": WEIGHT})
    (warning,) = ort(int8={}).test(case).warnings
    assert "the test's own inputs" in warning


def test_a_case_is_collected_only_for_a_precision_that_it_speaks_of(tmp_path):
    half = relu_case(tmp_path / "half", tolerances={"f32": {}, "f16": {}})
    assert [accepts(half, precision) for precision in (None, "f16", "int8")] == [True, True, False]
    codes = np.eye(2, dtype=np.int8)
    for operator, wanted in (("MatMulInteger", True), ("Add", False)):
        nodes = [helper.make_node(operator, ["a", "a"], ["y"])]
        exact = write_onnx_case(tmp_path / operator, nodes, {"a": codes}, {"y": codes})
        assert accepts(exact, "int8") == accepts(exact, "f16") == wanted


def test_seeded_samples_differ_from_the_test_and_keep_fixed_inputs(tmp_path):
    samples = samples_of(embedding_case(tmp_path / "case"), samples=3)
    assert len({X.tobytes(), *(sample["x"].tobytes() for sample in samples)}) == 4
    assert all(np.array_equal(sample["ids"], IDS) for sample in samples)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no calibration sample matches"),
        (lambda path: path.write_bytes(b"\x80\x04junk"), "is not a whole .npz file"),
        (lambda path: np.savez(path, x=X), "lacks the input 'ids'"),
        (lambda path: np.savez(path, x=X, ids=IDS[:2]), "holds 2xi64, but the input 'ids' is 8"),
        (lambda path: np.savez(path, x=X, ids=np.array([None])), "is not a whole .npy array"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, write, message):
    case = embedding_case(tmp_path / "case")
    write(tmp_path / "case.npz")
    with pytest.raises(BadFileError, match=message):
        samples_of(case, files="{case}.npz")
