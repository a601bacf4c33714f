"""ONNX models and folders that are unusual but valid. `add` makes a right case, or says why not."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from backends.onnx_support import make_target, read_case, step_names
from mlassay.cases import builder

RANDOM = np.random.default_rng(0)
W, V = (RANDOM.normal(0, 0.3, shape).astype(np.float32) for shape in ((64, 64), (64, 16)))
CPU = {"providers": ["CPUExecutionProvider"]}
MLP = [
    make_node("MatMul", ["x", "w"], ["m"]),
    make_node("Relu", ["m"], ["r"]),
    make_node("MatMul", ["r", "v"], ["y"]),
]


def save(path, nodes, weights, x=(4, 64), y=(4, 16), code=TensorProto.FLOAT, **options):
    ports = [[helper.make_tensor_value_info(name, code, s)] for name, s in (("x", x), ("y", y))]
    constants = [numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "model", *ports, constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, **options)
    return path


@pytest.fixture
def add(command, tmp_path):
    def run(model, *options, to="case"):
        done = command("add", model, "--to", to, *options)
        assert done.code == 0, done.err
        return read_case(tmp_path / to)

    return run


@pytest.mark.parametrize("name", ["output_0.npy", "input_0.npy"])
def test_external_data_may_have_the_name_of_a_cases_file(add, tmp_path, name):
    options = {"save_as_external_data": True, "location": name}
    model = save(tmp_path / "m.onnx", MLP, {"w": W, "v": V}, **options)
    np.save(tmp_path / "x.npy", W[:4])
    case = add(model, "--input", "x.npy")
    assert (case.folder / name).read_bytes() == (tmp_path / name).read_bytes()
    assert make_target(tmp_path, "onnxruntime", CPU).test(case).extent == "verified"


def test_external_data_cannot_be_named_case_json(command, tmp_path):
    options = {"save_as_external_data": True, "location": "case.json"}
    save(tmp_path / "m.onnx", MLP, {"w": W, "v": V}, **options)
    assert "is named case.json" in command("add", "m.onnx", "--to", "case").err
    assert not (tmp_path / "case").exists()


@pytest.mark.slow
def test_a_folder_with_brackets_runs_by_its_path_and_by_its_id(add, mlassay, tmp_path):
    add(save(tmp_path / "m.onnx", MLP, {"w": W, "v": V}), to="head[batch2]")
    for name in ("head[batch2]", "head[batch2]/case.json::test[onnxruntime_cpu_default]"):
        done = mlassay("run", name, "--config-files", "onnxruntime_cpu_default")
        assert [record.extent for record in done.results.records] == ["verified"], done.output


def test_a_vendors_operator_needs_no_import_of_its_domain(add, tmp_path):
    nodes = [make_node("FastGelu", ["x"], ["y"], domain="com.microsoft")]
    case = add(save(tmp_path / "m.onnx", nodes, {}, y=(4, 64)))
    record = make_target(tmp_path, "onnxruntime", CPU).test(case)
    assert (record.outcome, record.extent) == ("passed", "ran unchecked")


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize(
    ("lengths", "attributes", "ignored"),
    [([4, 2], {}, "sequence_lens"), ([4, 4], {"clip": 0.1}, "clip"), ([4, 4], {}, None)],
)
def test_the_evaluator_is_no_witness_of_what_it_ignores(
    command, tmp_path, operator, gates, lengths, attributes, ignored
):
    weights = {"w": W[None, : 2 * gates, :3], "r": V[None, : 2 * gates, :2], "n": np.int32(lengths)}
    # ONNX Runtime has no kernels for this layout, so it cannot object.
    inputs = ["x", "w", "r", "", "n"]
    node = make_node(operator, inputs, ["y"], hidden_size=2, layout=1, **attributes)
    save(tmp_path / "m.onnx", [node], weights, (2, 4, 3), (2, 4, 1, 2))
    done = command("add", "m.onnx", "--to", "case")
    assert done.code == (4 if ignored else 0), done.err
    assert not ignored or f"its {operator} ignores {ignored}" in done.err


def test_a_sigmoid_is_checked_as_tightly_as_the_exp_that_it_nearly_is(add, tmp_path):
    limits = []
    for name in ("Sigmoid", "Exp"):
        nodes, shape = [make_node(name, ["x"], ["y"])], (16, 64)
        model = save(tmp_path / "m.onnx", nodes, {}, shape, shape, TensorProto.FLOAT16)
        (output,) = builder.read_case(add(model, "--range", "x=-7:-4", to=name).folder).outputs
        limits.append(output.tolerances["f16"].relative_l2)
    assert limits[0] < 1.5 * limits[1]


@pytest.mark.slow
def test_the_int8_tolerance_follows_the_configs_samples_while_it_can_fail(add, tmp_path):
    x = RANDOM.normal(0, 1, (4, 64)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    case = add(save(tmp_path / "m.onnx", MLP, {"w": W, "v": V}), "--input", "x.npy")
    section = CPU | {"int8": {}, "calibration": {"files": "sample.npz"}}
    target = make_target(tmp_path, "onnxruntime", section)

    np.savez(tmp_path / "sample.npz", x=x / 50)
    clipped = target.test(case)
    assert clipped.outcome == "failed"
    assert "the case's own tolerance is used" in clipped.warnings[0]

    np.savez(tmp_path / "sample.npz", x=x * 6)
    record = target.test(case)
    assert record.outcome == "passed", record.failure
    stored = json.loads(case.file.read_text())["outputs"][0]["tolerances"]["int8"]
    assert record.outputs[0].relative_l2 > stored["relative_l2"]

    save(case.folder / "m.onnx", MLP, {"w": W, "v": V[::-1]})
    assert target.test(case).outcome == "failed"


@pytest.mark.slow
def test_a_quantized_model_is_tested_as_it_is_under_int8(add, tmp_path):
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["a"]),
        make_node("DequantizeLinear", ["v", "scale", "zero"], ["b"]),
        make_node("MatMul", ["a", "b"], ["y"]),
    ]
    weights = {"v": (V * 100).astype(np.int8), "scale": np.float32(1 / 127), "zero": np.int8(0)}
    case = add(save(tmp_path / "m.onnx", nodes, weights))
    target = make_target(tmp_path, "onnxruntime", CPU | {"int8": {}})
    record = target.test(case)
    assert (record.outcome, len(record.outputs)) == ("passed", 1), record.failure
    assert step_names(record, "quantize") == ["none: quantized already"]
    save(case.folder / "m.onnx", nodes, weights | {"v": weights["v"][::-1]})
    assert target.test(case).outcome == "failed"
