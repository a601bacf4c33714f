"""What `add` takes: the user's tensors, Model Zoo folders, dynamic shapes, MLIR and PyTorch."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import mlassay
from mlassay.cases.builder import read_case
from mlassay.cli.main import main
from onnx_samples import BIAS, WEIGHT, save_linear, save_model

BOTH = ["iree_cpu_default", "onnxruntime_cpu_default"]
X = np.linspace(-1, 1, 120, dtype=np.float32).reshape(3, 40)
Y = X @ WEIGHT + BIAS
MLIR = """
func.func private @unused() { return }
func.func @square(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = arith.mulf %x, %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
"""


def save_tensor(path, name, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pb":
        onnx.save_tensor(numpy_helper.from_array(values, name), path)
    elif path.suffix == ".npz":
        np.savez(path, **{name: values})
    elif path.suffix == ".npy":
        np.save(path, values)
    else:
        values.tofile(path)
    return path


def programs(folder, configs):
    """Verify the case. Returns the digest of each test's program on IREE."""
    records = mlassay.run(folder, configs=configs).records
    assert [(r.failure, r.extent) for r in records] == [(None, "verified")] * len(records)
    assert {record.config for record in records} == set(configs)
    return {r.variant: r.binary_sha256 for r in records if r.config == "iree_cpu_default"}


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb", ".bin"])
def test_inputs_and_expected_outputs_come_in_any_format(tmp_path, suffix, capsys):
    x, y = (save_tensor(tmp_path / f"{n}{suffix}", n, v) for n, v in (("x", X), ("y", Y)))
    command = ["add", save_linear(tmp_path / "m.onnx"), "--to", tmp_path / "case", "--force"]
    command = [*map(str, command), "--input", str(x), "--expected", f"y={y}"]
    assert main(command) == 0
    case = read_case(tmp_path / "case")
    assert np.array_equal(np.load(tmp_path / "case" / case.inputs[0].file), X)
    assert np.array_equal(np.load(tmp_path / "case" / case.outputs[0].file), Y)
    assert case.outputs[0].source.startswith("the expected outputs, confirmed by ONNX Runtime")

    y.write_bytes(y.read_bytes()[:-5])
    assert main(command) == 4
    assert str(y) in capsys.readouterr().err


def test_an_expected_output_that_no_engine_confirms_is_refused_unless_trusted(tmp_path):
    wrong = Y.copy()
    wrong[2, 7] += 0.01
    given = {"to": tmp_path / "case", "inputs": {"x": X}, "expected": {"y": wrong}}
    with pytest.raises(mlassay.UnfitError, match=r"(?s)\[2, 7\]: got .*--trust expected"):
        mlassay.add(save_linear(tmp_path / "m.onnx"), **given)
    folder = mlassay.add(tmp_path / "m.onnx", trust="expected", **given)
    assert np.array_equal(np.load(folder / "output_0.npy"), wrong)


def test_a_zoo_folder_gives_a_test_for_each_data_set(tmp_path):
    save_linear(tmp_path / "zoo" / "model.onnx")
    for number, rows in ((0, 3), (1, 2)):
        for what, values in (("input", X), ("output", Y)):
            path = tmp_path / "zoo" / f"test_data_set_{number}" / f"{what}_0.pb"
            save_tensor(path, "", values[:rows])
    case = read_case(mlassay.add(tmp_path / "zoo", to=tmp_path / "case"))
    found = [(one.name, one.outputs[0].shape) for one in case.data_sets]
    assert found == [("test_data_set_0", (3, 64)), ("test_data_set_1", (2, 64))]


@pytest.mark.slow
def test_dynamic_dimensions_stay_dynamic_and_tensors_bind_by_name(tmp_path):
    nodes = [("Sub", ["a", "b"], "less", {}), ("Mul", ["a", "w"], "scaled", {})]
    kind = (TensorProto.FLOAT, ["rows", "past + 1", 1024])
    inputs, outputs = {"a": kind, "b": kind}, {"less": kind, "scaled": kind}
    constants = {"w": WEIGHT.ravel()[:1024]}
    saving = {"save_as_external_data": True, "location": "w.bin"}
    model = save_model(tmp_path / "m.onnx", nodes, inputs, outputs, constants, **saving)
    with pytest.raises(mlassay.UnfitError, match=r"--dim rows=SIZE --dim 'past \+ 1=SIZE'"):
        mlassay.add(model, to=tmp_path / "case")
    folder = mlassay.add(model, to=tmp_path / "case", dims={"rows": [1, 2], "past + 1": [3, 1]})
    stated = json.loads((folder / "case.json").read_text())
    stated["data_sets"][0]["inputs"].reverse()
    stated["data_sets"][0]["outputs"].reverse()
    (folder / "case.json").write_text(json.dumps(stated))
    found = programs(folder, BOTH)
    assert list(found) == ["rows_1-past1_3", "rows_2-past1_1"]
    assert len(set(found.values())) == 1


@pytest.mark.slow
def test_mlir_gets_seeded_inputs_and_says_where_its_reference_is_from(tmp_path):
    (tmp_path / "m.mlir").write_text(MLIR)
    folder = mlassay.add(tmp_path / "m.mlir", to=tmp_path / "case", dims={"input_0:0": 5})
    (output,) = read_case(folder).data_sets[0].outputs
    assert output.shape == (5, 4)
    assert "under iree_cpu_default. The same compiler is under test" in output.source
    (record,) = mlassay.run(folder).records
    assert (record.outcome, record.extent) == ("passed", "ran unchecked")

    # A user who reports a miscompile has an expected output that the compiler does not give.
    given = {"inputs": [X[:, :4]], "expected": [X[:, :4] ** 3]}
    (record,) = mlassay.run(mlassay.add(tmp_path / "m.mlir", to=tmp_path / "bug", **given)).records
    assert record.failure.cause == "wrong numbers"


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("func.func @f(", {}, "is not MLIR that IREE reads"),
        (MLIR, {"function": "squares"}, "did you mean 'square'"),
        (MLIR, {}, "add --dim input_0:0=SIZE"),
        ("func.func @f(%x: i32) -> i32 { return %x : i32 }", {}, "input_0 is i32, but must be"),
    ],
)
def test_mlir_that_cannot_be_a_case_is_refused(tmp_path, text, options, complaint):
    (tmp_path / "m.mlir").write_text(text)
    with pytest.raises(mlassay.MlassayError, match=complaint):
        mlassay.add(tmp_path / "m.mlir", to=tmp_path / "case", **options)


@pytest.mark.slow
def test_a_module_is_one_program_for_inputs_of_several_sizes(torch, tmp_path):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.drop = torch.nn.Linear(40, 40), torch.nn.Dropout()
            self.register_buffer("shift", torch.ones(40))
            self.tied = self.first

        def forward(self, x, unused=None, gate=None):
            return {"y": self.tied(self.drop(self.first(x)) + self.shift) * gate}

    module = Gate().half()
    shapes = [(1, 5, 40), (2, 3, 40)]
    data = [{"inputs": {"gate": torch.rand(s).half(), "x": torch.randn(s).half()}} for s in shapes]
    folder = mlassay.add(module, to=tmp_path / "case", data_sets=data)
    assert module.training
    case = read_case(folder)
    assert (case.precision, case.modules, case.onnx) == ("f16", ("model.mlir",), "model.onnx")
    assert "in f32, confirmed by ONNX Runtime" in case.data_sets[0].outputs[0].source
    found = programs(folder, BOTH)
    assert list(found) == ["x0_1-x1_5", "x0_2-x1_3"]
    assert len(set(found.values())) == 1


@pytest.mark.slow
def test_a_saved_program_keeps_its_example_and_takes_other_sizes(torch, tmp_path):
    module, x = torch.nn.Linear(40, 8), torch.from_numpy(X)
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(program, tmp_path / "m.pt2")
    folder = mlassay.add(tmp_path / "m.pt2", to=tmp_path / "case", dims={"input:0": [3, 1]})
    example, seeded = read_case(folder).data_sets
    assert np.load(folder / example.outputs[0].file) == pytest.approx(module(x).detach().numpy())
    assert (seeded.inputs[0].shape, seeded.inputs[0].seeded.spread) == ((1, 40), 1)
    programs(folder, BOTH)


@pytest.mark.slow
def test_a_form_that_cannot_be_exported_is_a_warning_unless_it_is_the_last(
    torch, tmp_path, monkeypatch
):
    def fail(*_):
        raise RuntimeError("no lowering")

    module = torch.nn.Linear(40, 8)
    monkeypatch.setattr("mlassay.adding.torch_model.weightless_graph", fail)
    with pytest.warns(UserWarning, match="gets no model.onnx.*no lowering"):
        case = read_case(mlassay.add(module, to=tmp_path / "one", inputs=[X]))
    assert (case.modules, case.onnx) == (("model.mlir",), None)
    assert "The model has no ONNX form" in case.outputs[0].source

    monkeypatch.setattr("mlassay.adding.torch_model.mlir_text", fail)
    with pytest.raises(mlassay.UnfitError, match=r"(?s)neither.*no model.mlir.*no lowering"):
        mlassay.add(module, to=tmp_path / "none", inputs=[X])
