"""IREE's ONNX importer on models whose opset cannot be upgraded."""

import json

import onnx
from onnx import TensorProto

from onnx_samples import save_model


def test_a_model_of_another_domain_reaches_the_compiler(mlassay, tmp_path):
    kind, node = (TensorProto.FLOAT, [4]), ("Binarizer", ["x"], "y", {"domain": "ai.onnx.ml"})
    path = save_model(tmp_path / "case" / "m.onnx", [node], {"x": kind}, {"y": kind})
    model = onnx.load(path)
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path)
    document = {"file_format": "mlassay_case_v1", "onnx": path.name}
    path.with_name("case.json").write_text(json.dumps(document))
    record = mlassay("run", "case", "--skip-all-runs").record
    assert "iree-compile" in [step.name for step in record.steps]
