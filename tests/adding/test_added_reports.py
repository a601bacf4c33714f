"""Models as bug reports ship them: with state, a parameter archive, NaN or narrow types."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from safetensors.numpy import save_file

import mlassay
from mlassay.cases.builder import read_case
from mlassay.cases.values import made_input
from mlassay.numerics.element_types import DTYPES
from mlassay.pipeline.verification import UNRETURNED_STATE
from onnx_samples import save_model

X = np.linspace(-1.1, 2, 8, dtype=np.float32)
GLOBAL = """
module @model {
  util.global private @gain = #stream.parameter.named<"model"::"gain"> : tensor<8xf32>
  util.global private mutable @last = dense<1.0> : tensor<8xf32>
  func.func @step(%x: tensor<8xf32>) -> tensor<8xf32> {
    %gain = util.global.load @gain : tensor<8xf32>
    %y = arith.mulf %x, %gain : tensor<8xf32>
    %old = util.global.load @last : tensor<8xf32>
    %new = arith.addf %old, %x : tensor<8xf32>
    util.global.store %new, @last : tensor<8xf32>
    return %y : tensor<8xf32>
  }
}
"""
ARGUMENT = """
!value = !torch.vtensor<[8],f32>
func.func @main(%x: !value, %cache: !torch.tensor<[8],f32>) -> !value {
  %old = torch.copy.to_vtensor %cache : !value
  %new = torch.aten.mul.Tensor %old, %x : !value, !value -> !value
  torch.overwrite.tensor.contents %new overwrites %cache : !value, !torch.tensor<[8],f32>
  %y = torch.aten.neg %x : !value -> !value
  return %y : !value
}
"""


def record_of(folder, config="iree_cpu_default"):
    (record,) = mlassay.run(folder, configs=config).records
    return record


def wrong_outputs(folder, file, old, new):
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    return [output.name for output in record_of(folder).outputs if not output.matches]


@pytest.mark.slow
def test_a_global_is_checked_and_weights_come_from_an_archive(tmp_path):
    (source := tmp_path / "m.mlir").write_text(GLOBAL)
    save_file({"gain": X + 3}, archive := tmp_path / "w.safetensors")
    given = {"to": tmp_path / "case", "inputs": [X], "expected": [X * (X + 3), X + 1]}
    with pytest.raises(mlassay.UnfitError, match="add --parameters model=FILE"):
        mlassay.add(source, **given)
    folder = mlassay.add(source, parameters=archive, **given)
    archive.unlink()
    assert record_of(folder).extent == "verified"

    stated = json.loads((folder / "case.json").read_text())
    assert wrong_outputs(folder, stated["modules"][0], "addf", "subf") == ["last.after"]

    # The same case without the caller: both of its calls match, and the global goes unseen.
    del stated["returns_state"], stated["modules"][1], stated["outputs"][1]
    (folder / "case.json").write_text(json.dumps(stated))
    assert record_of(folder).unchecked == [UNRETURNED_STATE]


@pytest.mark.slow
def test_a_mutable_argument_is_checked_against_pytorch(torch, tmp_path):
    (tmp_path / "m.mlir").write_text(ARGUMENT)
    folder = mlassay.add(tmp_path / "m.mlir", to=tmp_path / "case", inputs=[X, X + 3])
    state = read_case(folder).outputs[1]
    assert np.array_equal(np.load(folder / state.file), X * (X + 3))
    assert "confirmed by pytorch" in state.source
    assert (folder / "m.mlir").read_text() == ARGUMENT
    assert record_of(folder).extent == "verified"
    assert wrong_outputs(folder, "m.mlir", "%old, %x", "%old, %old") == ["input_1.after"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "cause"), [("maximumf", None), ("maxnumf", "NaN or infinity")]
)
def test_nan_that_is_given_must_be_passed_on(tmp_path, operator, cause):
    (tmp_path / "m.mlir").write_text(f"""
        func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {{
          %zero = arith.constant dense<0.0> : tensor<8xf32>
          %y = arith.{operator} %x, %zero : tensor<8xf32>
          return %y : tensor<8xf32>
        }}""")
    x = np.where(np.arange(8) == 5, np.float32("nan"), X)
    given = {"inputs": [x], "expected": [np.maximum(x, 0)]}
    record = record_of(mlassay.add(tmp_path / "m.mlir", to=tmp_path / "case", **given))
    assert (record.failure.cause if record.failure else None) == cause


def cast_from(tmp_path, code):
    nodes = [("Cast", ["x"], "y", {"to": TensorProto.FLOAT})]
    ports = {"x": (code, [16, 16])}, {"y": (TensorProto.FLOAT, [16, 16])}
    path = save_model(tmp_path / "m.onnx", nodes, *ports)
    model = onnx.load(path)
    model.opset_import[0].version, model.ir_version = 21, 10
    onnx.save(model, path)
    return mlassay.add(path, to=tmp_path / "case")


@pytest.mark.parametrize(("code", "least"), [(TensorProto.INT4, -8), (TensorProto.UINT4, 0)])
def test_int4_is_seeded_over_its_whole_range(tmp_path, code, least):
    (spec,) = read_case(cast_from(tmp_path, code)).inputs
    assert set(made_input(spec).astype(int).flat) == set(range(least, least + 16))


def test_fp8_gets_every_finite_value(tmp_path):
    folder = cast_from(tmp_path, TensorProto.FLOAT8E4M3FN)
    codes = np.fromfile(folder / read_case(folder).inputs[0].file, np.uint8)
    assert len(set(codes)) == 254
    assert np.isfinite(codes.view(DTYPES["f8E4M3FN"])).all()


def test_an_onnx_model_may_give_nan_if_its_input_holds_it(tmp_path):
    kind = (TensorProto.FLOAT, [8])
    model = save_model(tmp_path / "m.onnx", [("Exp", ["x"], "y", {})], {"x": kind}, {"y": kind})
    x = np.where(np.arange(8) == 5, np.float32("nan"), X)
    folder = mlassay.add(model, to=tmp_path / "case", inputs=[x])
    assert np.load(folder / "output_0.npy") == pytest.approx(np.exp(x), rel=1e-5, nan_ok=True)
    assert record_of(folder, "onnxruntime_cpu_default").extent == "verified"
