"""The references and checks that `add` derives for ONNX models, held to real stacks."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlassay
from mlassay.cases.builder import read_case
from mlassay.cases.case_json import read_case_folder
from mlassay.numerics.compare import compare
from mlassay.numerics.element_types import DTYPES
from mlassay.references import evaluator, onnx_checks, witnesses
from mlassay.storage.cache import Cache
from onnx_samples import BIAS, WEIGHT, save_linear, save_model

F32, F16, I64 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64
ORT, IREE = "onnxruntime_cpu_default", "iree_cpu_default"
MATRICES = {"x": (F32, [8, 40])}, {"y": (F32, [8, 64])}


@pytest.fixture
def add(tmp_path):
    """Save a model and add it. Returns the case's folder."""

    def run(nodes, takes, gives, constants=None, name="case", **options):
        model = save_model(tmp_path / "m.onnx", nodes, takes, gives, constants)
        return mlassay.add(model, to=tmp_path / name, **options)

    return run


def invocation(folder, precision=None):
    (case,) = read_case_folder(folder, mlassay.Suite(folder.parent))
    return case.load_invocation(mlassay.FileFinder(case, Cache(folder / "cache")), (), precision)


def verified(folder, *configs):
    records = mlassay.run(folder, configs=configs).records
    assert [record.failure for record in records] == [None] * len(records)
    assert {record.extent for record in records} == {"verified"}
    return records


@pytest.mark.parametrize("fill", [-1e9, np.finfo("f4").min, -np.inf])
def test_a_mask_hides_no_logit_at_any_precision(add, fill):
    kept = np.tril(np.ones((8, 64), bool), 40)
    nodes = [("MatMul", ["x", "w"], "all", {}), ("Where", ["kept", "all", "fill"], "y", {})]
    constants = {"w": WEIGHT, "kept": kept, "fill": np.array(fill, "f4")}
    folder = add(nodes, *MATRICES, constants)
    for precision in ("f32", "f16", "bf16", "int8"):
        (check,) = invocation(folder, precision).references
        negated_row = np.where(kept & (np.arange(8) == 3)[:, None], -check.values, check.values)
        assert compare(check.values, check).matches
        assert not compare(negated_row, check).matches


@pytest.mark.slow
def test_int8_allows_for_clipping_by_calibration(add):
    nodes = [
        ("MatMul", ["x", "w"], "a", {}),
        ("Relu", ["a"], "r", {}),
        ("MatMul", ["r", "v"], "y", {}),
    ]
    constants = {"w": WEIGHT, "v": WEIGHT.T[:, :10].copy()}
    folder = add(nodes, {"x": (F32, [1, 40])}, {"y": (F32, [1, 10])}, constants, seed=3)
    (record,) = verified(folder, "onnxruntime_cpu_int8")
    assert record.outputs[0].relative_l2 > 0.05  # Quantizing alone costs about 0.01.


def test_the_record_names_the_witnesses_and_what_the_check_cannot_see(add):
    constants = {"w": WEIGHT * np.where(np.arange(64) == 9, 1e-4, 1).astype("f4")}
    folder = add([("MatMul", ["x", "w"], "y", {})], *MATRICES, constants)
    (exact,) = verified(folder, ORT)[0].outputs
    (int8,) = mlassay.run(folder, configs=["onnxruntime_cpu_int8"]).records
    assert (int8.outcome, int8.extent) == ("passed", "ran unchecked")
    assert "confirmed by ONNX's evaluator" in exact.reference_source
    assert not exact.unchecked
    assert "'y': errors in 1 of 64 slices along axis 1 (9) are not detected" in int8.unchecked


def test_layers_in_a_branch_get_the_tolerance_that_they_get_outside(add):
    weights = {"w": (WEIGHT[:, :40] / 3).astype("f2")}
    layers = [("MatMul", [f"t{n}", "w"], f"t{n + 1}", {}) for n in range(6)]
    kind = (F16, [4, 40])
    flat = add(layers, {"t0": kind}, {"t6": kind}, weights, name="flat")
    body = helper.make_graph(
        [helper.make_node(operator, reads, [writes]) for operator, reads, writes, _ in layers],
        "body",
        [],
        [helper.make_tensor_value_info("t6", *kind)],
    )
    branch = [("If", ["which"], "y", {"then_branch": body, "else_branch": body})]
    nested = add(branch, {"t0": kind, "which": (TensorProto.BOOL, [])}, {"y": kind}, weights)
    bounds = [read_case(one).outputs[0].tolerances["f16"].relative_l2 for one in (flat, nested)]
    assert bounds[1] == pytest.approx(bounds[0], rel=0.25)


@pytest.mark.parametrize("operator", ["CumSum", "ReduceSum"])
def test_a_count_of_a_masks_ones_is_an_exact_index(add, operator):
    nodes = [
        (operator, ["mask", "axis"], "count", {}),
        ("Cast", ["count"], "position", {"to": I64}),
        ("Gather", ["table", "position"], "y", {}),
    ]
    mask, gives = np.tril(np.ones((8, 8), "f4")), {"y": (F32, [8, None, 64])}
    constants = {"axis": np.array([1]), "table": WEIGHT}
    folder = add(nodes, {"mask": (F32, [8, 8])}, gives, constants, inputs=[mask])
    assert read_case(folder).outputs[0].tolerances["f32"].relative_l2 < 1e-5


def test_an_index_is_right_if_its_score_ties(add):
    nodes = [("Exp", ["x"], "s", {}), ("ArgMax", ["s"], "y", {"axis": 1, "keepdims": 0})]
    x = np.array([[0.5, 0.5005, 0.1], [0.1, 0.5, 0.9]], "f2")
    (check,) = invocation(
        add(nodes, {"x": (F16, [2, 3])}, {"y": (I64, [2])}, inputs=[x])
    ).references
    answers = [[1, 2], [0, 2], [2, 2], [1, 1]]
    assert [compare(np.array(a), check).matches for a in answers] == [True, True, False, False]


def test_an_unsorted_top_k_may_come_in_any_order_but_must_be_the_right_set(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[1, 6] x) => (float[1, 3] v, int64[1, 3] i) <int64[1] k = {3}> {
            v, i = TopK <sorted = 0> (x, k)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    x = np.array([[4, 9, 1, 7, 4, 0]], "f4")
    folder = mlassay.add(tmp_path / "m.onnx", to=tmp_path / "case", inputs=[x])
    values, indices = invocation(folder).references
    assert compare(np.array([[4, 9, 7]], "f4"), values).matches
    assert not compare(np.array([[1, 9, 7]], "f4"), values).matches
    answers = {(0, 3, 1): True, (3, 4, 1): True, (0, 4, 1): False, (1, 1, 3): False}
    assert {a: compare(np.array([a]), indices).matches for a in answers} == answers


def test_a_uint8_by_int8_product_has_its_true_sum_on_any_cpu(add):
    w = np.random.default_rng(0).integers(-128, 128, (64, 16), dtype=np.int8)
    kinds = {"x": (TensorProto.UINT8, [8, 64])}, {"y": (TensorProto.INT32, [8, 16])}
    call = invocation(add([("MatMulInteger", ["x", "w"], "y", {})], *kinds, {"w": w}))
    assert np.array_equal(call.references[0].values, call.arguments[0].value.astype(int) @ w)
    assert "confirmed by ONNX's evaluator" in call.references[0].source


def test_a_padded_int8_by_uint8_convolution_has_its_true_sum_on_any_cpu(add):
    w = np.random.default_rng(0).integers(0, 256, (4, 16, 1, 1), dtype=np.uint8)
    kinds = {"x": (TensorProto.INT8, [1, 16, 6, 6])}, {"y": (TensorProto.INT32, [1, 4, 8, 8])}
    call = invocation(add([("ConvInteger", ["x", "w"], "y", {"pads": [1] * 4})], *kinds, {"w": w}))
    padded = np.pad(call.arguments[0].value.astype(int), [(0, 0), (0, 0), (1, 1), (1, 1)])
    expected = np.einsum("nchw,oc->nohw", padded, w[..., 0, 0])
    assert np.array_equal(call.references[0].values.reshape(expected.shape), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "name"), [(TensorProto.BFLOAT16, "bf16"), (TensorProto.DOUBLE, "f64")]
)
def test_bf16_and_f64_models_verify_in_their_own_type(add, tmp_path, code, name):
    np.save(tmp_path / "x.npy", WEIGHT[:2, :40].astype(DTYPES[name]))
    nodes, constants = [("MatMul", ["x", "w"], "y", {})], {"w": WEIGHT.astype(DTYPES[name])}
    kinds = {"x": (code, [2, 40])}, {"y": (code, [2, 64])}
    folder = add(nodes, *kinds, constants, inputs=[tmp_path / "x.npy"])
    assert list(read_case(folder).outputs[0].tolerances) == [name]
    verified(folder, IREE)


def test_a_model_that_one_engine_cannot_run_says_that_it_has_one_witness(tmp_path):
    model = onnx.load(save_linear(tmp_path / "m.onnx", rows=2))
    model.opset_import[0].version = 1000
    onnx.save(model, tmp_path / "m.onnx")
    (output,) = read_case(mlassay.add(tmp_path / "m.onnx", to=tmp_path / "case")).outputs
    assert "ONNX's evaluator" in output.source.partition(" alone. ONNX Runtime cannot run it")[0]
    assert 1e-6 < output.tolerances["f32"].relative_l2 < 2e-5


@pytest.fixture
def spoil_onnxruntime(monkeypatch):
    """No fault of ONNX Runtime's is known that would last, so its bias is spoilt."""

    def spoil(*types):
        def load(model):
            model = onnx.ModelProto.FromString(model.SerializeToString())
            for tensor in model.graph.initializer:
                if tensor.name == "b" and tensor.data_type in types:
                    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, "b"))
            return evaluator.ONNXRUNTIME.load(model)

        engines = (replace(evaluator.ONNXRUNTIME, load=load), evaluator.NUMPY)
        for module in (onnx_checks, witnesses):
            monkeypatch.setattr(module, "ENGINES", engines)

    return spoil


def test_a_dispute_is_settled_in_f64_or_refused_with_its_place(spoil_onnxruntime, tmp_path):
    model = save_linear(tmp_path / "m.onnx", rows=2)
    spoil_onnxruntime(F32)
    call = invocation(mlassay.add(model, to=tmp_path / "settled"))
    (check,) = call.references
    assert check.values == pytest.approx(call.arguments[0].value @ WEIGHT + BIAS, abs=1e-4)
    assert "in f64. Not confirmed by ONNX Runtime" in check.source

    spoil_onnxruntime(F32, TensorProto.DOUBLE)
    with pytest.raises(mlassay.UnfitError, match="first differ at the Add that gives 'y'"):
        mlassay.add(model, to=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    (trusted,) = invocation(mlassay.add(model, to=tmp_path / "trusted", trust="onnx")).references
    assert np.array_equal(trusted.values, check.values)


def test_an_old_opset_is_upgraded_for_quantizing(tmp_path):
    model = onnx.load(save_linear(tmp_path / "m.onnx", rows=8))
    model.opset_import[0].version = 7
    onnx.save(model, tmp_path / "m.onnx")
    verified(mlassay.add(tmp_path / "m.onnx", to=tmp_path / "case"), "onnxruntime_cpu_int8")
