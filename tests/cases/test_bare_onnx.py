"""ONNX files with no case around them."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from backends.onnx_support import make_target
from mlassay.cases.walk import cases_at, find_cases
from mlassay.storage.cache import Cache
from mlassay.triage.case_names import find_case

HEADER = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]> net '
PORTS = "(float[n, 64] x) => (float[n, 64] y)"
CPU = {"providers": ["CPUExecutionProvider"]}


def save(path, text):
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.parser.parse_model(HEADER + text), path)
    return path


@pytest.mark.slow
def test_every_file_of_a_folder_ends_as_a_record(mlassay, tmp_path):
    models = {
        "tanh": f"{PORTS} {{ y = Tanh(x) }}",
        "log": f"{PORTS} {{ y = Log(x) }}",
        "vendor": f"{PORTS} {{ y = com.microsoft.FastGelu(x) }}",
        "unknown": f"{PORTS} {{ y = com.example.Odd(x) }}",
        "sequence": "(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }",
        "shape": "(float[1] x, int64[2] to) => (float[3, 4] y) { y = Expand(x, to) }",
    }
    for name, text in models.items():
        save(tmp_path / "models" / f"{name}.onnx", text)
    (tmp_path / "models/corrupt.onnx").write_bytes(b"not a model")
    before = sorted((tmp_path / "models").iterdir())
    done = mlassay("run", "models", "--config-files", "onnxruntime_cpu_default")
    records = {record.variant: record for record in done.results.records}
    assert (done.code, "Traceback" in done.output) == (1, False)
    assert sorted((tmp_path / "models").iterdir()) == before
    assert [records.pop(name).extent for name in ("tanh", "log")] == ["verified"] * 2
    assert records.pop("vendor").extent == "ran unchecked"
    assert "is corrupt" in records.pop("corrupt").failure.cause
    assert {record.outcome for record in records.values()} == {"skipped"}
    assert "com.example" in records["unknown"].reason
    assert "'x' is not a tensor of numbers" in records["sequence"].reason
    assert "no reference could be made" in records["shape"].reason


@pytest.mark.slow
def test_only_a_confirmed_reference_makes_a_stack_red(tmp_path):
    gelu = "<float r = {1.4142135}, float one = {1}, float half = {0.5}> {"
    gelu += " d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }"
    save(tmp_path / "models/both.onnx", f"{PORTS} {gelu}")
    save(tmp_path / "models/one.onnx", f"{PORTS} {{ y = com.microsoft.Gelu(x) }}")
    for path in (tmp_path / "models").iterdir():  # Only a large Gelu is approximated.
        model = onnx.load(path)
        for info in (*model.graph.input, *model.graph.output):
            info.type.tensor_type.shape.dim[1].dim_value = 1024
        onnx.save(model, path)
    entries = {"optimization.enable_gelu_approximation": 1}
    target = make_target(tmp_path, "onnxruntime", CPU | {"session_entries": entries})
    both, one = map(target.test, cases_at(tmp_path / "models"))
    assert (both.outcome, both.failure.cause) == ("failed", "wrong numbers")
    assert (one.outcome, one.failure) == ("skipped", None)
    assert "only 'onnxruntime' gave, so either may be wrong: wrong numbers" in one.reason


@pytest.mark.slow
def test_references_are_kept_until_the_external_data_changes(tmp_path, shared_cache):
    path, made = tmp_path / "models/linear.onnx", []
    target = make_target(tmp_path, "onnxruntime", CPU | {"int8": {}})
    for seed in (0, 0, 1):
        model = onnx.load(save(path, f"{PORTS} {{ y = MatMul(x, w) }}"))
        weight = np.random.default_rng(seed).normal(size=(64, 64)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
        path.with_name("w.bin").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="w.bin")
        made.append(find_case(str(path), Cache(shared_cache)).made)
    assert made[0] == made[1] != made[2]
    record = target.test(*cases_at(path.parent))
    assert (record.outcome, len(record.outputs)) == ("passed", 1), record.failure


@pytest.mark.parametrize("beside", ["test_models.py", "case.json"])
def test_a_model_beside_a_case_or_a_python_test_is_theirs(tmp_path, beside):
    save(tmp_path / "m.onnx", f"{PORTS} {{ y = Abs(x) }}")
    assert [case.variant for case in cases_at(tmp_path)] == ["m"]
    (tmp_path / beside).touch()
    assert "m" not in [case.variant for case in cases_at(tmp_path)]


def test_a_model_in_a_subfolder_of_a_case_is_that_cases(tmp_path):
    save(tmp_path / "onnx/m.onnx", f"{PORTS} {{ y = Abs(x) }}")
    (tmp_path / "case.json").write_text('{"file_format": "mlassay_case_v1", "onnx": "onnx/m.onnx"}')
    assert [case.onnx for case in find_cases([tmp_path], Cache(tmp_path))] == ["onnx/m.onnx"]
