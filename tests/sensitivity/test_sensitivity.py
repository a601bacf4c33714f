"""`mlassay sensitivity` on the real ONNX Runtime, with outliers planted in known layers."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from backends.onnx_support import F32, X, quantized_case, relu_case, write_onnx_case
from harness import run_cases
from mlassay.backends.onnxruntime.backend import OnnxRuntimeBackend
from mlassay.numerics.seeded import seeded_tensor
from mlassay.sensitivity.findings import Sensitivity, cost_of
from mlassay.sensitivity.study import nodes_to_keep
from triage.faults import watch_leases

LAYERS = 5
ORT = {"providers": ["CPUExecutionProvider"], "int8": {"symmetric": False}}


def write_chain(folder, planted=2, named=True, only_weight=False):
    """Five matmuls. One has a huge weight, in a column that the next layer ignores.

    With `only_weight` it is always multiplied by zero, so that no activation has outliers.
    """
    weights = {f"w{n}": seeded_tensor(0, f"w{n}", (16, 16), F32, 0, 0.45) for n in range(LAYERS)}
    weights[f"w{planted}"][3, 5] = 40
    weights[f"w{planted + 1}"][5] = 0
    if only_weight:
        weights[f"w{planted - 1}"][:, 3] = 0
    nodes, value = [], X
    for n in range(LAYERS):
        reads = [f"h{n - 1}" if n else "x", f"w{n}"]
        nodes += [
            helper.make_node("MatMul", reads, [f"p{n}"], name=f"layer{n}" if named else ""),
            helper.make_node("Tanh", [f"p{n}"], [f"h{n}"]),
        ]
        value = np.tanh(value @ weights[f"w{n}"])
    outputs = {f"h{LAYERS - 1}": value}
    return write_onnx_case(folder, nodes, {"x": X}, outputs, weights, {"f32": {"atol": 1e-4}})


@pytest.fixture
def sensitivity(command):
    """Run the command on `chain` under a config with this section; return its code and text."""

    def run(*arguments, **stack):
        config = {"config_name": "mine", **(stack or {"onnxruntime": ORT})}
        Path("mine.json").write_text(json.dumps(config))
        done = command("sensitivity", "chain", "--config-files", "mine.json", *arguments)
        return done.code, done.out + (done.err if done.code == 4 else "")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "int8"), [(0, {"symmetric": False}), (3, {"per_channel": True})]
)
def test_the_planted_layer_is_first_and_the_simulation_is_true(
    sensitivity, tmp_path, planted, int8
):
    write_chain(tmp_path / "chain", planted)
    code, text = sensitivity("--json", onnxruntime=ORT | {"int8": int8})
    found = Sensitivity.model_validate_json(text)
    worst, second, *_ = found.nodes
    assert (code, found.measured, len(found.nodes)) == (0, True, LAYERS)
    assert worst.name == f"layer{planted}"
    assert worst.error > 3 * second.error
    weight = worst.tensors[0]
    assert (weight.role, weight.high, weight.outlier_share) == ("weight", 40, 1 / 256)
    (output,) = found.outputs
    assert found.simulated_error == pytest.approx(output.relative_l2, rel=0.1)
    assert output.cosine == pytest.approx(1 - output.relative_l2**2 / 2, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("named", "node"), [(True, "layer2"), (False, "p2")])
def test_the_written_config_bounds_a_case_that_was_skipped(sensitivity, tmp_path, named, node):
    case = write_chain(tmp_path / "chain", named=named)
    for seed in range(8):
        np.savez(f"sample{seed}.npz", x=seeded_tensor(seed + 1, "x", X.shape, F32, 0, 1))
    int8 = ORT["int8"] | {"per_channel": False}
    section = ORT | {"calibration": {"files": "sample*.npz"}, "int8": int8}
    keys = {"onnxruntime": section, "environment": {"A_TOKEN": "made-up", "OMP_NUM_THREADS": "1"}}
    code, text = sensitivity("--target", "0.08", "--to", "else where/new.json", **keys)
    assert code == 0
    assert f"leave 1 of 5 nodes in float:\n  {node}\n" in text
    assert "mlassay run chain --config-files 'else where/new.json'" in text
    (skipped,) = run_cases(case.folder, "mine.json")
    assert (skipped.outcome, "mlassay sensitivity" in skipped.reason) == ("skipped", True)
    written = Path("else where/new.json")
    (record,) = run_cases(case.folder, written)
    assert (record.outcome, record.extent) == ("passed", "ran unchecked")
    assert 0.005 < record.outputs[0].relative_l2 < 0.08
    assert "max_relative_l2" in record.outputs[0].unchecked[0]

    document = json.loads(written.read_text())
    assert document["environment"] == {"OMP_NUM_THREADS": "1"}
    del document["onnxruntime"]["float_nodes"]
    written.write_text(json.dumps(document))
    assert run_cases(case.folder, written)[0].failure.cause == "wrong numbers"


@pytest.mark.slow
def test_per_channel_scales_keep_every_node_in_int8_where_they_suffice(sensitivity, tmp_path):
    case = write_chain(tmp_path / "chain", only_weight=True)
    code, text = sensitivity("--target", "0.08", "--to", "new.json")
    assert (code, "For an error of 0.08, use per-channel scales." in text) == (0, True)
    assert json.loads(Path("new.json").read_text())["onnxruntime"]["int8"]["per_channel"]
    assert run_cases(case.folder, "new.json")[0].outcome == "passed"


def test_a_target_out_of_reach_writes_nothing(sensitivity, tmp_path):
    write_chain(tmp_path / "chain")
    code, text = sensitivity("--target", "0.0001", "--skip-all-runs")
    assert (code, "out of reach" in text, "(simulated)" in text) == (1, True, True)
    assert [path.name for path in tmp_path.glob("*.json")] == ["mine.json"]


def test_a_stack_that_cannot_exclude_nodes_says_so_and_needs_no_gpu(sensitivity, tmp_path):
    write_chain(tmp_path / "chain")
    section = {"target": "gpu", "int8": True}
    code, text = sensitivity("--target", "0.08", "--skip-all-runs", migraphx=section)
    assert code == 1
    assert "in float:\n  layer2\n" in text
    assert "No config was written: MIGraphX's quantizer cannot exclude single nodes" in text


@pytest.mark.parametrize(
    ("write", "arguments", "section", "message"),
    [
        (write_chain, [], {"providers": ORT["providers"]}, "does not quantize to int8"),
        (write_chain, ["--target", "0.1", "--to", "mine.json"], ORT, "mine.json exists"),
        (write_chain, ["--to", "new.json"], ORT, "no effect without --target"),
        (quantized_case, ["--skip-all-runs"], ORT, "is quantized already"),
        (relu_case, ["--skip-all-runs"], ORT, "nothing to lower"),
    ],
)
def test_a_refusal_names_its_cause(sensitivity, tmp_path, write, arguments, section, message):
    write(tmp_path / "chain")
    code, text = sensitivity(*arguments, onnxruntime=section)
    assert (code, message in text) == (4, True), text


def test_masks_are_left_out_and_nan_is_the_worst_error():
    expected = np.array([3, 4, -np.inf, -1e9])
    cost = cost_of("y", np.array([4.0, 3, 0, 0]), expected)
    assert (cost.relative_l2, cost.cosine) == pytest.approx((2**0.5 / 5, 24 / 25))
    assert cost_of("y", np.array([np.nan, 4, 0, 0]), expected).relative_l2 == np.inf
    assert cost_of("y", np.array([1, 2]), np.array([1, 3])).share_different == 0.5


@given(
    st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1)), min_size=1, max_size=12),
    st.floats(0, 2),
)
def test_the_chosen_nodes_meet_the_bound_and_none_is_needless(nodes, bound):
    """Nodes of one group share a tensor, which does its harm while any of them is in int8."""
    harm_of = dict(nodes)
    group_of = {f"n{index}": group for index, (group, _) in enumerate(nodes)}

    def error(in_int8):
        return sum(harm_of[group] for group in sorted({group_of[name] for name in in_int8}))

    ranked = sorted(group_of, key=lambda name: -error([name]))
    kept = nodes_to_keep(ranked, error, bound)
    in_int8 = set(ranked) - set(kept)
    assert error(in_int8) <= bound
    assert all(error(in_int8 | {name}) > bound for name in kept)


def test_the_stack_is_measured_under_the_gpus_lease(sensitivity, tmp_path, monkeypatch):
    write_chain(tmp_path / "chain")
    held = watch_leases(monkeypatch, OnnxRuntimeBackend)
    assert sensitivity()[0] == 0
    assert set(held) == {True}
