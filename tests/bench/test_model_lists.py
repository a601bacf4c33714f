"""A model list through `run` and `bench`, on the real stacks."""

import json

import numpy as np
import onnx
import pyjson5
import pytest
from onnx import helper, numpy_helper

from backends.migraphx.conftest import installation  # noqa: F401
from backends.onnx_support import X, edit_case, embedding_case, make_target, write_onnx_case
from mlassay.bench.baselines import Baselines
from mlassay.bench.results import read_run
from mlassay.cases.case import FileFinder
from mlassay.cases.suite import NO_DIRECTORIES
from mlassay.cases.walk import rows_of
from mlassay.config.configs import load_configs
from mlassay.config.row_settings import for_row
from mlassay.errors import MlassayError
from mlassay.pipeline.accuracy import with_limits_judged
from mlassay.pipeline.reuse import reusable_records
from mlassay.plugin.distribution import Durations, assign_shards
from mlassay.plugin.selection import Selection
from mlassay.records import (
    AccuracyCheck,
    Failure,
    FailureKind,
    Outcome,
    Results,
    SkipKind,
    Stage,
    write_results,
)
from mlassay.report.accuracy import render_accuracy
from mlassay.storage.cache import Cache
from onnx_samples import BIAS, WEIGHT, save_linear, save_model
from perf_samples import benchmark, run_of
from support import CHECKOUT, write_case, write_config

ORT = {"providers": ["CPUExecutionProvider"]}
SAMPLES = np.random.default_rng(1).uniform(-1, 1, (6, 40)).astype(np.float32)


def write_list(folder, *rows, columns=""):
    path = folder / "models.csv"
    path.write_text("\n".join([f"name,model,batch,precision{columns}", *rows]))
    return path


def save_quantized(path, scale):
    """`save_linear`, with its input in int8 at this scale."""
    model = onnx.load(save_linear(path))
    model.graph.node[0].input[0] = "rounded"
    for operator, source, result in (("De", "codes", "rounded"), ("", "x", "codes")):
        name = f"{operator}quantize".capitalize() + "Linear"
        model.graph.node.insert(0, helper.make_node(name, [source, "s", "z"], [result]))
    for name, value in (("s", np.float32(scale)), ("z", np.int8(0))):
        model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    onnx.save(model, path)


@pytest.mark.slow
def test_run_gives_exactly_the_rows_and_a_bad_scale_turns_the_gate_red(mlassay, tmp_path):
    save_linear(tmp_path / "float.onnx")
    save_quantized(tmp_path / "coarse.onnx", 1.5)
    np.savez(tmp_path / "samples.npz", x=SAMPLES)
    rows = (
        "good,float.onnx,4,int8,samples.npz,top-5>=100%,",
        "bad,coarse.onnx,4,int8,samples.npz,top-1>=90%,float.onnx",
        "half,float.onnx,4,fp16,samples.npz",
        "absent,nowhere.onnx,1,fp32",
    )
    write_list(tmp_path, *rows, columns=",samples,accuracy,float_model")
    done = mlassay("run", "models.csv", "--config-files", "onnxruntime_cpu_default")
    good, bad, half, absent = done.results.records
    assert done.code == 1
    assert [record.variant for record in done.results.records] == ["good", "bad", "half", "absent"]
    assert (good.outcome, good.figures["top_5"]) == (Outcome.PASSED, 100)
    assert [step.name for step in good.steps].count("run") < 3, "the samples' runs are one step"
    assert 0.99 < good.figures["cosine"] < 1

    # The last batch is filled up, and what fills it does not count.
    best = [(x @ WEIGHT + BIAS).argmax(1) for x in (SAMPLES, np.round(SAMPLES / 1.5) * 1.5)]
    assert bad.figures["top_1"] == pytest.approx(100 * np.mean(best[0] == best[1]))
    assert (bad.outcome, bad.failure.kind) == (Outcome.FAILED, FailureKind.GOLDEN)
    assert "on 6 samples; the limit is 90%" in bad.failure.details
    assert "(❌ under 90%)" in done.output
    assert (half.skip_kind, absent.outcome) == (SkipKind.UNSUITED, Outcome.ERROR)
    assert "models.csv:5: " in absent.failure.cause


def score(folder, accuracy, samples=X, target=None):
    """Test a row of `case`, whose batch is 8."""
    np.savez(folder / "s.npz", x=samples)
    row = f"a,case,8,fp32,s.npz,{accuracy},{'float' * (folder / 'float').exists()}"
    (case,) = rows_of(write_list(folder, row, columns=",samples,accuracy,float_model"))
    return (target or make_target(folder, "onnxruntime", ORT)).test(case)


def sum_case(folder, weight):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    write_onnx_case(folder, nodes, {"x": X}, {"y": X @ weight}, {"w": weight})


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_one_value_a_sample_is_scored_over_all_samples(tmp_path, shape):
    ours, theirs, samples = np.ones(shape, "f"), np.arange(16, dtype="f").reshape(shape), X**4
    sum_case(tmp_path / "case", ours)
    sum_case(tmp_path / "float", theirs)
    record = score(tmp_path, "cosine>=0.999", samples[:5])
    a, b = ((samples[:5] @ weight).ravel() for weight in (ours, theirs))
    assert record.figures["cosine"] == pytest.approx(a @ b / np.sqrt(a @ a * (b @ b)), abs=1e-5)
    assert record.outcome is Outcome.FAILED
    assert "top-1 does not fit" in score(tmp_path, "top-1>=90%").failure.cause


def test_a_sample_on_which_the_float_model_has_no_values_is_an_error(tmp_path):
    sum_case(tmp_path / "case", np.ones((16, 2), "f"))
    record = score(tmp_path, "cosine>=0.99", np.concatenate([X, X * np.float32("nan")]))
    assert record.outcome is Outcome.ERROR
    assert record.failure.cause == "the float model gives no finite value for sample 9"


def test_the_first_output_needs_no_reference_to_be_scored(tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Abs", ["x"], ["z"])]
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": -X, "z": abs(X)})
    edit_case(case, lambda document: document["outputs"].pop(0))
    record = score(tmp_path, "top-1>=100%")
    assert (record.failure, record.figures["top_1"]) == (None, 100)


def test_a_row_with_samples_is_never_reused(tmp_path):
    sum_case(tmp_path / "case", np.ones((16, 2), "f"))
    target = make_target(tmp_path, "onnxruntime", ORT)
    target.probe()
    results = Results.unfinished().model_copy(update={"records": [score(tmp_path, "", X, target)]})
    write_results(tmp_path / "old.json", results)
    target.workspace.reusable = reusable_records(tmp_path / "old.json")
    again = score(tmp_path, "", X[:3], target)
    assert (again.reused_from, again.accuracy[0].samples) == (None, 3)


def test_a_row_is_not_timed_in_place_of_being_scored(tmp_path):
    (write_case(tmp_path / "case") / "run_module_io_flags.txt").unlink()
    timed = {"mode": "benchmark", "file_name": "model.mlir"}
    (tmp_path / "case/run_module_io.json").write_text(json.dumps(timed))
    (row,) = rows_of(write_list(tmp_path, "a,case,1,fp32"))
    case = row.prepared(FileFinder(row, Cache(tmp_path)), None)
    assert (case.problem, case.timing) == (None, None)


@pytest.mark.slow
def test_a_limit_fails_a_row_whose_reference_has_one_witness(tmp_path):
    tensor = onnx.TensorProto.FLOAT, [2, 1024]
    gelu = [("Gelu", ["x"], "y", {"domain": "com.microsoft"})]
    model = onnx.load(save_model(tmp_path / "a.onnx", gelu, {"x": tensor}, {"y": tensor}))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "a.onnx")
    np.savez(tmp_path / "s.npz", x=np.linspace(-3, 3, 2048, dtype="f").reshape(2, -1))
    rows = "loose,a.onnx,2,fp32,s.npz,psnr>=40", "tight,a.onnx,2,fp32,s.npz,psnr>=99"
    entries = {"optimization.enable_gelu_approximation": 1}
    target = make_target(tmp_path, "onnxruntime", ORT | {"session_entries": entries})
    path = write_list(tmp_path, *rows, columns=",samples,accuracy")
    loose, tight = map(target.test, rows_of(path))
    assert (loose.outcome, tight.outcome) == (Outcome.SKIPPED, Outcome.FAILED)
    assert tight.failure.cause == "under the limit for psnr"


def test_rows_named_as_kinds_of_weights_have_their_own_baselines(tmp_path):
    rows = []
    for name, size in (("seeded", 100), ("splats", 200)):
        rows.append(benchmark("models.csv", variant=name, precision="fp32"))
        rows[-1].record.binary_bytes, rows[-1].record.stack.device = size, None
    Baselines(tmp_path).update(rows)
    assert [Baselines(tmp_path).find(row.record).binary_bytes for row in rows] == [100, 200]


@pytest.mark.slow
@pytest.mark.usefixtures("installation")
def test_bench_times_the_selected_rows_in_their_precisions(command, tmp_path):
    embedding_case(tmp_path / "case")
    write_list(tmp_path, "a,case,8,fp32", "b,case,8,int8-fp16", "left_out,case,8,bf16")
    options = "--config-files", "migraphx_ref_fp16", "--budget", "0.01", "-k", "not left"
    done = command("bench", "models.csv", *options, "--results-file", "new.json")
    full, lowered = read_run(tmp_path / "new.json").benchmarks
    assert (done.code, full.record.name, lowered.record.variant) == (0, "models.csv/a", "b")
    assert full.record.outputs[0].relative_l2 < 1e-6 < 1e-3 < lowered.record.outputs[0].relative_l2
    assert full.latency.inferences_per_second == pytest.approx(8000 / full.latency.median_ms)
    assert full.launches["ref::dot"] == 1
    table = command("compare", "new.json", "new.json").out
    assert "| models.csv/b | 8 |" in table
    assert "| models.csv/b | int8-fp16 | verified |" in table


@pytest.mark.parametrize(
    ("argument", "keywords", "expected"),
    [
        ("models.csv", "", ["bert", "bert_fp16", "gpt"]),
        ("models.csv", "bert and not FP16", ["bert"]),
        ("models.csv/bert", "", ["bert"]),
        ("models.csv::gpt[iree_cpu_default]", "", ["gpt"]),
        ("models.csv/brt", "", "did you mean 'bert'"),
        ("models.csv::gpt[other]", "", "none of the 3 cases is selected"),
        ("models.csv", "bert and", "-k bert and: at column"),
    ],
)
def test_rows_are_selected_as_pytest_does(tmp_path, argument, keywords, expected):
    write_list(tmp_path, "bert,a.onnx,1,fp32", "bert_fp16,a.onnx,1,fp16", "gpt,b.onnx,1,fp32")
    try:
        selection = Selection([f"{tmp_path}/{argument}"], keywords, Cache(tmp_path), NO_DIRECTORIES)
        found = [case.variant for case in selection.under(load_configs(["iree_cpu_default"]))]
    except MlassayError as error:
        found = str(error)
    assert expected in found if isinstance(expected, str) else expected == found


@pytest.mark.parametrize(
    ("config", "cells", "expected"),
    [
        ("migraphx_gfx90a_int8-fp16", "bf16,", {"int8": False, "fp16": False, "bf16": True}),
        ("migraphx_ref_default", "fp8,--disable-fast-math", {"fp8": True, "fast_math": False}),
        ("onnxruntime_gfx90a_int8", "fp16,", {"precision": "f16", "int8": None}),
        ("onnxruntime_gfx90a_fp16", "fp32,", {"precision": None}),
    ],
)
def test_a_rows_precision_replaces_the_configs(tmp_path, config, cells, expected):
    (case,) = rows_of(write_list(tmp_path, f"a,a.onnx,1,{cells}", columns=",flags"))
    section = for_row(*load_configs([config]), case).settings.section
    assert {key: getattr(section, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("a,case,3,fp32,", "models.csv:2: case has fixed shapes, with a batch of 1"),
        ("a,case,8,fp32,--fast-mth", "the flag '--fast-mth' is no key of a config"),
        pytest.param("a,open.onnx,2,fp32,", "add tokens=SIZE", marks=pytest.mark.slow),
    ],
)
def test_a_row_that_cannot_be_met_is_an_error(tmp_path, row, said):
    embedding_case(tmp_path / "case")
    tensor = onnx.TensorProto.FLOAT, ["batch", "tokens"]
    save_model(tmp_path / "open.onnx", [("Relu", ["x"], "y", {})], {"x": tensor}, {"y": tensor})
    (case,) = rows_of(write_list(tmp_path, row, columns=",flags"))
    record = make_target(tmp_path, "onnxruntime", ORT).test(case)
    assert record.outcome is Outcome.ERROR
    assert said in record.failure.cause


def test_each_bundled_row_names_a_case_of_its_batch_and_precision(shared_cache):
    for row in rows_of(CHECKOUT / "suites/models/models.csv"):
        case = row.prepared(FileFinder(row, Cache(shared_cache)), None)
        assert (case.problem, case.skip, bool(case.onnx_files)) == (None, None, True), row.variant


def test_rows_are_spread_over_shards():
    tests = [(row, "cpu") for row in rows_of(CHECKOUT / "suites/models/models.csv")]
    assert set(assign_shards(tests, 3, Durations({}, {}))) == {1, 2, 3}


@pytest.mark.parametrize(
    ("before", "fails", "after"),
    [([], True, ["models.csv/a"]), (["models.csv"], False, ["models.csv/b"])],
)
def test_one_rows_compile_says_nothing_of_anothers(command, tmp_path, before, fails, after):
    path = write_list(tmp_path, "a,a.onnx,1,fp32", "b,b.onnx,1,fp32")
    config = write_config(tmp_path / "cpu.json", expected_compile_failures=before)
    shared = {"case_folder": str(path), "precision": "fp32", "config_file": str(config)}
    a = benchmark("models.csv", variant="a", outcome=Outcome.UNEXPECTED_PASS, **shared)
    b = benchmark("models.csv", variant="b", outcome=Outcome.SKIPPED, **shared)
    if fails:
        a.record.outcome, a.record.binary_sha256 = Outcome.FAILED, None
        a.record.failure = Failure(stage=Stage.COMPILE, kind=FailureKind.DIAGNOSTIC, cause="no")
    write_results(tmp_path / "results.json", run_of(a, b).as_test_results())
    assert command("update-xfails", "results.json").code == 0
    assert pyjson5.decode(config.read_text())["expected_compile_failures"] == after


@pytest.mark.parametrize(
    ("kind", "left"),
    [
        ("wrong output", "wrong output"),
        ("machine fault", "machine fault"),
        ("crash", "golden value"),
    ],
)
def test_only_wrong_output_can_excuse_a_missed_limit(tmp_path, kind, left):
    (case,) = rows_of(write_list(tmp_path, "a,a.onnx,1,fp32"))
    missed = AccuracyCheck(metric="top_1", value=50, least=90, samples=2)
    failure = with_limits_judged(case, Failure(stage="run", kind=kind, cause="no"), [missed])
    assert (failure.kind, "the limit is 90%" in failure.details) == (left, True)


def test_a_rows_name_stays_text_in_the_table_of_accuracy():
    record = benchmark("models.csv", variant="<b>|*a* @all", precision="fp32").record
    assert r"| models.csv/&lt;b&gt;\|\*a\* \@all |" in "".join(render_accuracy([(record, None)]))
