"""`mlassay add`: from a user's ONNX model to a verdict."""

import json
import shutil

import numpy as np
import pytest
from onnx import TensorProto

from mlassay.cases.builder import read_case, seeded_input
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.cases.values import made_input
from mlassay.errors import UnfitError
from onnx_samples import BIAS, WEIGHT, WORDS, save_embedding, save_linear, save_model

MATRIX = (TensorProto.FLOAT, [16, 32])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cases" / "mine"


@pytest.fixture
def add(folder, command):
    """Returns the complaint, which is empty if the command succeeded."""

    def run(model, *options):
        done = command("add", model, "--to", folder, *options)
        assert done.code in (0, 4)
        return done.err if done.code else ""

    return run


@pytest.mark.slow
def test_a_model_with_external_data_is_verified_at_each_batch_size(add, folder, tmp_path, mlassay):
    model = save_linear(tmp_path / "from" / "linear.onnx", data="weights.bin")
    assert add(model, "--dim", "n=1,3") == ""
    shutil.rmtree(model.parent)
    before = sorted(folder.iterdir())
    done = mlassay("run", folder, "--config-files", "iree_cpu_default", "onnxruntime_cpu_default")
    verdicts = [(record.variant, record.extent.value) for record in done.results.records]
    assert done.code == 0, done.output
    assert sorted(verdicts) == [("batch_1", "verified")] * 2 + [("batch_3", "verified")] * 2
    assert sorted(folder.iterdir()) == before
    assert "batches" not in (folder / "case.json").read_text()

    data = bytearray((folder / "weights.bin").read_bytes())
    data[:4] = np.float32(9).tobytes()
    (folder / "weights.bin").write_bytes(data)
    changed = mlassay("run", folder)
    assert [record.failure.cause for record in changed.results.records] == ["wrong numbers"] * 2


def test_a_varied_length_is_not_taken_for_the_batch(add, folder, tmp_path):
    model = save_embedding(tmp_path / "m.onnx")
    assert add(model, "--dim", "batch=2", "--dim", "tokens=8,16") == ""
    cases = read_case_folder(folder, Suite(folder))
    assert [(case.variant, case.batch_size) for case in cases] == [
        ("tokens_8", 2),
        ("tokens_16", 2),
    ]
    assert cases[0].document.dynamic_shapes  # Each is still fixed to its size.


def test_token_ids_stay_inside_their_table_and_the_mask_has_padding(add, folder, tmp_path):
    model = save_embedding(tmp_path / "m.onnx")
    assert add(model, "--dim", "batch=4", "--dim", "tokens=32") == ""
    case = read_case(folder)
    ids, mask = map(made_input, case.inputs)
    assert set(ids.ravel()) == set(range(len(WORDS)))
    assert mask.tolist() == [[1] * 28 + [0] * 4] * 4
    assert case.batch_size == 4
    assert np.array_equal(np.load(folder / case.outputs[0].file), WORDS[ids] * mask[..., None])


def test_the_users_own_input_sets_the_dimension(add, folder, tmp_path):
    np.save(tmp_path / "x.npy", x := np.linspace(-1, 1, 200, dtype=np.float32).reshape(5, 40))
    assert add(save_linear(tmp_path / "m.onnx"), "--input", f"x={tmp_path / 'x.npy'}") == ""
    case = read_case(folder)
    assert np.array_equal(np.load(folder / case.inputs[0].file), x)
    assert np.load(folder / case.outputs[0].file) == pytest.approx(x @ WEIGHT + BIAS, abs=1e-4)


def test_an_unnamed_dimension_a_range_and_a_seed(add, folder, tmp_path):
    model = save_linear(tmp_path / "m.onnx", rows=None)
    assert "add --dim x:0=SIZE" in add(model)
    assert add(model, "--dim", "x:0=9", "--range", "x=3:5", "--seed", 7) == ""
    (item,) = read_case(folder).inputs
    assert (item.shape, item.seeded.seed) == ((9, 40), 7)
    assert 3 < made_input(item).min() < 3.1 < 4.9 < made_input(item).max() < 5


def test_tolerances_widen_as_precision_falls(add, folder, tmp_path):
    assert add(save_linear(tmp_path / "m.onnx", rows=8)) == ""
    tolerances = read_case(folder).outputs[0].tolerances
    bounds = [tolerances[key].relative_l2 for key in ("f32", "f16", "bf16", "int8")]
    assert bounds == sorted(bounds)
    assert bounds[0] < 1e-5


def test_a_precision_that_ruins_the_result_gets_no_tolerance(add, folder, tmp_path):
    nodes = [("Add", ["x", "far"], "moved", {}), ("Sub", ["moved", "far"], "y", {})]
    constants = {"far": np.array(2000, np.float32)}
    assert (
        add(save_model(tmp_path / "m.onnx", nodes, {"x": MATRIX}, {"y": MATRIX}, constants)) == ""
    )
    assert list(read_case(folder).outputs[0].tolerances) == ["f32"]


def test_a_quantized_model_may_be_off_by_a_level(add, folder, tmp_path):
    nodes = [
        ("QuantizeLinear", ["x", "s", "z"], "q", {}),
        ("DequantizeLinear", ["q", "s", "z"], "y", {}),
    ]
    constants = {"s": np.array(0.01, np.float32), "z": np.array(0, np.int8)}
    assert (
        add(save_model(tmp_path / "m.onnx", nodes, {"x": MATRIX}, {"y": MATRIX}, constants)) == ""
    )
    case = read_case(folder)
    assert list(case.outputs[0].tolerances) == [case.precision] == ["quantized"]
    assert case.outputs[0].tolerances["quantized"].atol == pytest.approx(4 * 0.01)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("", "no size is set for 'batch', 'tokens'; add --dim batch=SIZE --dim tokens=SIZE"),
        ("--dim batch=1 --dim token=4", "no dynamic dimension 'token'; did you mean 'tokens'?"),
        ("--dim batch=one", "--dim batch=one: write NAME=SIZE"),
        ("--dim batch=-1", "--dim batch=-1: write NAME=SIZE"),
        ("--dim batch=1 --dim batch=2", "--dim is given twice for 'batch'"),
        ("--dim batch=1,2 --dim tokens=3,4,5", "one size, or one for each test"),
        ("--input id=ids.npy", "no input 'id'; did you mean 'ids'?"),
        ("--input ids=absent.npy", "absent.npy"),
        ("--input ids=m.onnx", "m.onnx is not a whole .npy array"),
        ("--input ids=floats.npy", "takes 'ids' as i64 ['batch', 'tokens'], but is given f64"),
        ("--input ids=ids.npy --dim batch=5", "'batch' is 2 in the input 'ids', not 5"),
        ("--input ids=ids.npy --range ids=0:1", "'ids' has both --input and --range"),
        ("--range ids=3:1", "--range ids=3:1: write NAME=LOW:HIGH"),
        ("--dim batch=1 --dim tokens=4 --range ids=50:60", "ONNX Runtime cannot run"),
        ("--dim batch=1 --dim tokens=4 --range attention_mask=0:0", "gives only zeros"),
    ],
)
def test_bad_options_are_named(add, folder, tmp_path, monkeypatch, options, complaint):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", np.ones((2, 3), np.int64))
    np.save("floats.npy", np.ones((2, 3)))
    assert complaint in add(save_embedding(tmp_path / "m.onnx"), *options.split())
    assert not folder.exists()


@pytest.mark.parametrize(
    ("name", "kept", "complaint"),
    [
        ("m.onnx", 0, "m.onnx is corrupt, or is not an ONNX model"),
        ("m.onnx", 100, "m.onnx is corrupt, or is not an ONNX model"),
        ("m.onnx", None, "m.onnx is missing"),
        ("weights.bin", 100, "weights.bin is too short"),
        ("weights.bin", None, "weights.bin is missing"),
    ],
)
def test_a_damaged_file_is_named(add, folder, tmp_path, name, kept, complaint):
    model, damaged = save_linear(tmp_path / "m.onnx", 2, data="weights.bin"), tmp_path / name
    if kept is None:
        damaged.unlink()
    else:
        damaged.write_bytes(damaged.read_bytes()[:kept])
    assert complaint in add(model)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("operator", "kind", "complaint"),
    [
        ("Sqrt", MATRIX, "'y' of {model} holds NaN"),
        ("RandomNormalLike", MATRIX, "{model} draws random numbers in RandomNormalLike"),
        ("Identity", (TensorProto.STRING, [2]), "{model}: 'x' is not a tensor of numbers"),
    ],
)
def test_a_model_that_cannot_be_checked_is_refused(add, tmp_path, operator, kind, complaint):
    model = save_model(tmp_path / "m.onnx", [(operator, ["x"], "y", {})], {"x": kind}, {"y": kind})
    assert complaint.format(model=model) in add(model)


def test_a_case_is_replaced_only_on_request(add, folder):
    model = save_linear(folder / "m.onnx")
    assert add(model, "--dim", "n=2") == ""
    assert "case.json exists" in add(model, "--dim", "n=3")
    assert read_case(folder).batch_size == 2
    assert add(model, "--dim", "n=3", "--force") == ""
    assert read_case(folder).batch_size == 3


@pytest.mark.slow
def test_force_removes_the_old_cases_files_and_only_those(add, folder, tmp_path):
    def names():
        return {path.name for path in folder.iterdir()}

    assert add(save_linear(folder / "mine.onnx"), "--dim", "n=2") == ""
    (folder / "NOTES.md").write_text("Why this case exists.")
    first = save_linear(tmp_path / "first.onnx", data="weights.bin")
    assert add(first, "--dim", "n=1,3", "--force") == ""
    assert add(folder / "first.onnx", "--dim", "n=1,2", "--force") == ""
    assert {"first.onnx", "weights.bin", "batch_2.output_0.npy"} <= names()
    assert add(save_linear(tmp_path / "second.onnx"), "--dim", "n=2", "--force") == ""
    assert not [name for name in names() if name.startswith(("first", "weights", "batch"))]
    assert {"mine.onnx", "NOTES.md", "second.onnx", "output_0.npy"} <= names()
    assert first.exists()


def test_force_keeps_the_model_of_a_case_that_lists_no_written_files(add, folder, tmp_path):
    assert add(save_linear(tmp_path / "only_copy.onnx"), "--dim", "n=2") == ""
    stored = json.loads((folder / "case.json").read_text())
    del stored["written_files"]  # As in a case written by hand, or by an earlier release.
    (folder / "case.json").write_text(json.dumps(stored))
    assert add(save_linear(tmp_path / "other.onnx"), "--dim", "n=2", "--force") == ""
    assert (folder / "only_copy.onnx").exists()


def test_a_size_that_cannot_fit_is_refused_before_it_is_made(add, folder, tmp_path):
    assert "MiB of memory" in add(save_linear(tmp_path / "m.onnx"), "--dim", f"n={10**13}")
    assert not folder.exists()
    with pytest.raises(UnfitError, match="making the input 'x' as 10000000000000x4xf32 would take"):
        made_input(seeded_input("x", (10**13, 4), "f32", 0, 1))


@pytest.mark.parametrize("name", ["net[01].onnx", "net[1,2].onnx"])
def test_a_name_with_brackets_is_written_as_it_is(add, folder, tmp_path, name):
    assert add(save_linear(tmp_path / name, rows=2)) == ""
    assert read_case(folder).onnx == name


def test_the_users_files_in_the_folder_are_kept(add, folder):
    model, given = save_linear(folder / "m.onnx", rows=2), folder / "real_weights.x.npy"
    np.save(given, np.ones((2, 40), np.float32))
    assert add(model, "--input", given) == ""
    assert given.exists()
