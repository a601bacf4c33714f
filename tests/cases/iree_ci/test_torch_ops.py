import json

import numpy as np
import pytest

from iree_ci_suites import npy, verdicts
from mlassay.errors import UnfitError
from mlassay.xfails.updates import plan_update
from support import write_config

MATMUL = """\
func.func @main(%a: !torch.vtensor<[?,8],f32>, %b: !torch.vtensor<[8,?],f32>)
    -> !torch.vtensor<[?,?],f32> attributes {torch.assume_strict_symbolic_shapes} {
  %c = torch.aten.matmul %a, %b : !torch.vtensor<[?,8],f32>, !torch.vtensor<[8,?],f32>
    -> !torch.vtensor<[?,?],f32>
  return %c : !torch.vtensor<[?,?],f32>
}
"""
# torch.matmul of `2 * numpy.random.rand(...) - 1` for 2x8 and then 8x3, after numpy.random.seed(5).
PRODUCT = np.array(
    [[-0.7891437, 0.3007841, 0.1413197], [-0.4515558, -0.0730496, -0.5470685]], np.float32
)


def write_op(suites, name, reference=PRODUCT, **changes):
    formulas = [{"shape": shape, "coeff": 2, "offset": -1} for shape in ([2, 8], [8, 3])]
    keys = {
        "flat_args": [{"Formula": formula} for formula in formulas],
        "seed": 5,
        "atol": 1e-5,
        "expected_output": [{"url": suites.serve(f"{name}.npy", npy(reference)), "value": None}],
    }
    folder = suites.write(f"torch_ops/AB/{name}/run_module_io.json", **keys | changes).parent
    (folder / "test.mlir").write_text(MATMUL)
    return folder


@pytest.mark.slow
def test_outputs_are_judged_as_allclose_would(suites):
    write_op(suites, "right")
    write_op(suites, "reseeded", seed=6)
    write_op(suites, "changed", PRODUCT * np.float32(1.01))
    write_op(suites, "within_rtol", PRODUCT * np.float32(1.01), rtol=0.011)
    write_op(suites, "weak", atol=50)
    write_op(suites, "nan", PRODUCT * np.float32("nan"))
    local = write_op(suites, "local", expected_output=[{"url": None, "value": "out.npy"}])
    np.save(local / "out.npy", -PRODUCT)
    results = suites.run("torch_ops", configs=write_config(suites.root / "cpu.json"))
    found = verdicts(results)
    assert "nothing matches without 'equal_nan'" in found.pop("nan")
    assert found == {
        **dict.fromkeys(["right", "within_rtol"], "passed, verified"),
        "weak": "passed, ran unchecked",
        **dict.fromkeys(["reseeded", "changed", "local"], "wrong numbers"),
    }
    assert [r.name for r in results.records if "all zeros" in str(r.unchecked)] == ["AB/weak"]


@pytest.mark.slow
def test_a_benchmark_is_held_against_the_configs_golden_time(suites):
    for name in ("quick", "slow", "unlisted"):
        write_op(suites, name, mode="benchmark", expected_output=None)
    config = write_config(
        suites.root / "cpu.json",
        golden_times_ms={"AB/quick": 1e4, "AB/slow": 1e-6, "AB/gone": 1},
        tolerance_factor=1.5,
        expected_run_failures=["AB/slow"],
    )
    results = suites.run("torch_ops", configs=config)
    assert verdicts(results) == {
        "quick": "passed, ran unchecked",
        "slow": "over the golden value for time",
        "unlisted": "it has no golden time",
    }
    assert results.records[0].goldens[0].limit == 1.5e4
    assert "AB/gone" in results.warnings[0]
    assert not any(record.run_key for record in results.records), "a time is never reused"


def test_rocprofv3s_shortest_kernel_takes_the_place_of_the_time(suites, monkeypatch):
    """The real tool needs an AMD GPU. This one runs the timer, and writes a trace of 2.5 ms."""
    folder = write_op(suites, "traced", mode="benchmark", expected_output=None)
    config = write_config(suites.root / "cpu.json", golden_times_ms={"AB/traced": 2})
    monkeypatch.setenv("PATH", str(suites.root / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(suites.root))
    with pytest.raises(UnfitError, match="rocprofv3 is neither on PATH"):
        suites.run("torch_ops", configs=config, benchmark_with_rocprofv3=True)

    trace = json.dumps({"rocprofiler-sdk-tool": [{"summary": [{"stats": {"min": 2_500_000}}]}]})
    (suites.root / "bin").mkdir()
    (tool := suites.root / "bin/rocprofv3").write_text(
        f"#!/bin/sh\necho '{trace}' >\"$4_results.json\"\nshift 7\n"
        ': >"${ROCPROF_TMPDIR:-.}/.rocprofv3"\n'
        'exec "$@" --benchmark_min_time=1x\n'
    )
    tool.chmod(0o755)
    (record,) = suites.run("torch_ops", configs=config, benchmark_with_rocprofv3=True).records
    assert record.failure.details.startswith("2.5 ms; the limit is 2.2 (2 x 1.1")
    assert "ROCPROF_TMPDIR=" in record.failure.command
    assert sorted(path.name for path in folder.iterdir()) == ["run_module_io.json", "test.mlir"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expected_output": []}, "needs an 'expected_output'"),
        ({"flat_args": [{"Formula": {"shape": [2], "dtype": "f32"}}]}, "not a numeric type"),
        ({"flat_args": [{"Formula": {"shape": [1 << 20] * 2}}]}, "more than the limit"),
        ({"mode": "bench"}, "'compare' or 'benchmark'"),
    ],
)
def test_a_slip_is_named(suites, changes, message):
    write_op(suites, "bad", **changes)
    assert message in suites.cases("torch_ops")["bad"].problem


def test_only_an_entry_of_that_kind_excuses_wrong_output(suites):
    for name in ("plain", "with_kind"):
        write_op(suites, name, -PRODUCT)
    entries = ["AB/plain", {"case": "AB/with_kind", "kind": "wrong output"}]
    config = write_config(suites.root / "cpu.json", expected_run_failures=entries)
    plain, with_kind = suites.run("torch_ops", configs=config).records
    assert (plain.outcome, with_kind.outcome) == ("failed", "expected failure")
    assert "only an entry of the kind 'wrong output' excuses this" in plain.reason
    (edit,) = plan_update([plain, with_kind]).edits
    assert edit.after.count("wrong output") == 2
