"""A case's ONNX model, as back ends get it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

from mlassay.cases import onnx_model as module
from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import Parameter, seeded_checksum, seeded_values
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.errors import BadFileError, OptionalFileError
from mlassay.graphs.onnx_graphs import point_at
from mlassay.storage.cache import Cache
from onnx_samples import BIAS, WEIGHT, save_linear

X = np.linspace(-1, 1, 80, dtype=np.float32).reshape(2, 40)
INPUT = {"name": "x", "shape": [2, 40], "dtype": "f32", "seeded": {"spread": 1}}
OUTPUT = {"name": "y", "shape": [2, 64], "dtype": "f32", "file": "y.npy", "tolerances": {"f32": {}}}


def onnx_model(files):
    return files.case.onnx_model(files)


@pytest.fixture
def graph(tmp_path):
    return tmp_path / "case" / "m.onnx"


@pytest.fixture
def cases(graph, tmp_path):
    """Write the case, and return a finder for each of its variants."""

    def write(**keys):
        document = {"file_format": "mlassay_case_v1", "onnx": "m.onnx", "inputs": [INPUT], **keys}
        (graph.parent / "case.json").write_text(json.dumps(document))
        found = read_case_folder(graph.parent, Suite(tmp_path))
        return {case.variant: FileFinder(case, Cache(tmp_path / "cache")) for case in found}

    return write


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"inputs": [INPUT | {"name": "xx"}]}, "the input 'xx', which the model lacks"),
        ({"inputs": [INPUT, INPUT]}, "gives the input 'x' twice"),
        ({"inputs": []}, "lacks the model's input 'x'"),
        ({"outputs": [OUTPUT | {"file": "complex.npy"}]}, "holds 2x64xcf64, but the output"),
    ],
)
def test_a_tensor_that_does_not_fit_the_graph_is_the_cases_fault(graph, cases, keys, complaint):
    save_linear(graph, rows=2)
    np.save(graph.with_name("complex.npy"), np.ones((2, 64), np.complex64))
    files = cases(**keys)[""]
    with pytest.raises(BadFileError, match=complaint):
        files.case.load_invocation(files)


def result(model):
    return onnxruntime.InferenceSession(str(model.path)).run(None, {"x": X})[0]


def save_weightless(graph, location):
    model = onnx.load(save_linear(graph, rows=2))
    for tensor, key in zip(model.graph.initializer, ("weight", "bias"), strict=True):
        point_at(tensor, location=location, tensor=key)
    graph.write_bytes(model.SerializeToString())


def test_a_plain_model_is_used_where_it_lies(graph, cases):
    save_linear(graph, rows=2)
    model = onnx_model(cases()[""])
    assert (model.path, model.weights) == (graph, None)


def test_running_a_case_does_not_import_onnx_or_ml_dtypes_until_it_needs_them():
    code = "import sys, mlassay.cases.case_json; sys.exit(any(map(sys.modules.get, sys.argv[1:])))"
    assert subprocess.run([sys.executable, "-c", code, "onnx", "ml_dtypes"]).returncode == 0


def test_a_large_model_gives_up_its_weights(graph, cases, monkeypatch):
    monkeypatch.setattr(module, "_LARGEST_PLAIN", WEIGHT.nbytes)
    save_linear(graph, rows=2)
    model = onnx_model(cases()[""])
    assert max(model.path.stat().st_size, model.bare_graph.stat().st_size) < WEIGHT.nbytes / 10
    assert result(model) == pytest.approx(X @ WEIGHT + BIAS, abs=1e-4)
    onnx.checker.check_model(model.path)


def test_the_digest_covers_external_data(graph, cases):
    save_linear(graph, rows=2, data="data.bin")
    before, data = onnx_model(cases()[""]), graph.with_name("data.bin")
    assert onnx_model(cases()[""]) == before
    data.write_bytes(bytes(data.stat().st_size))
    after = onnx_model(cases()[""])
    assert after.digest != before.digest
    assert not result(after).any()


def test_stored_batches_open_as_data_sets_with_static_shapes(graph, cases):
    save_linear(graph)
    larger = {"inputs": [INPUT | {"shape": [5, 40]}], "outputs": [OUTPUT | {"shape": [5, 64]}]}
    found = cases(
        dynamic_shapes=True, batch_size=2, outputs=[OUTPUT], batches=[{"batch_size": 5, **larger}]
    )
    assert list(found) == ["batch_2", "batch_5"]
    for files, size in zip(found.values(), (2, 5), strict=True):
        session = onnxruntime.InferenceSession(str(onnx_model(files).path))
        assert files.case.document.batch_size == size
        assert session.get_inputs()[0].shape == [size, 40]
        assert session.get_outputs()[0].shape == [size, 64]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({}, "needs 'dynamic_shapes'"),
        ({"dynamic_shapes": True}, "given twice"),
        ({"dynamic_shapes": True, "data_sets": [{}]}, "no 'modules' or 'data_sets'"),
        ({"batches": [4]}, "must be a list of objects"),
    ],
)
def test_bad_batches_are_refused(graph, cases, keys, problem):
    save_linear(graph)
    keys = {"batches": [{"batch_size": 1, "inputs": [], "outputs": []}], **keys}
    (files,) = cases(**keys).values()
    assert problem in files.case.problem


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"name": "z"}, r"takes the inputs \['x'\]"), ({"shape": [2, 41]}, "takes 'x' as f32")],
)
def test_inputs_that_do_not_fit_are_named(graph, cases, change, complaint):
    save_linear(graph)
    with pytest.raises(BadFileError, match=complaint):
        onnx_model(cases(dynamic_shapes=True, inputs=[INPUT | change])[""])


def test_weights_come_from_a_checkpoint_by_name_and_take_the_graphs_type(graph, cases):
    save_weightless(graph, "model.safetensors")
    checkpoint = graph.with_name("model.safetensors")
    save_file({"bias": BIAS.astype(np.float64), "weight": WEIGHT}, checkpoint)
    assert result(onnx_model(cases()[""])) == pytest.approx(X @ WEIGHT + BIAS, abs=1e-4)
    save_file({"weight": WEIGHT}, checkpoint)
    with pytest.raises(BadFileError, match="has no tensor 'bias'"):
        onnx_model(cases()[""])
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    with pytest.raises(BadFileError, match="not a whole safetensors file"):
        onnx_model(cases()[""])


def test_each_kind_of_weights_fills_a_parameter_scope(graph, cases):
    save_weightless(graph, "layer")
    parameters = (
        Parameter(name="weight", shape=(40, 64), dtype="f32", spread=1),
        Parameter(name="bias", shape=(64,), dtype="f32", center=2, spread=1),
    )
    listed = [parameter.model_dump() for parameter in parameters]
    manifest = {"sha256": seeded_checksum(parameters, 0), "parameters": listed}
    graph.with_name("layer.json").write_text(json.dumps(manifest))
    found = cases(
        parameters={"layer": "layer.json"},
        weights={"seeded": {"outputs": [OUTPUT]}, "splats": {}, "real_weights": {}},
    )
    weight, bias = (next(seeded_values(p, 0)).reshape(p.shape) for p in parameters)
    assert result(onnx_model(found["seeded"])) == pytest.approx(X @ weight + bias, abs=1e-4)
    splats = X @ np.full((40, 64), 0.01) + 2.01
    assert result(onnx_model(found["splats"])) == pytest.approx(splats, abs=1e-4)
    with pytest.raises(OptionalFileError, match="no real weights are pinned"):
        onnx_model(found["real_weights"])
