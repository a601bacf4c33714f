import pytest

from iree_ci_suites import TWICE, X, npy, verdicts
from mlassay.cases.goldens import TimingRule
from mlassay.xfails.updates import plan_update
from support import CPU_FLAGS


@pytest.mark.slow
def test_goldens_go_by_sku_and_all_are_reported(suites, monkeypatch):
    suites.sharktank_quality()
    suites.sharktank_benchmark(
        golden_time_ms={"roomy": 1e5, "tight": 1e-6},
        golden_time_tolerance_multiplier={"roomy": 1.1, "tight": 1.3},
        golden_dispatch={"roomy": 1},
        golden_size={"roomy": 1e6, "tight": 100},
    )

    def record_on(sku):
        monkeypatch.setenv("SKU", sku)
        return suites.run("sharktank/benchmarks").records[0]

    assert [check.passes for check in record_on("roomy").goldens] == [True] * 3
    assert record_on("tight").failure.cause == "over the golden values for size and time"
    unknown = record_on("mi250")
    assert unknown.outcome == "passed"
    assert unknown.warnings == ["no golden value is for SKU=mi250; the test has roomy, tight"]


def test_only_a_time_is_retried(suites, monkeypatch):
    monkeypatch.setenv("SKU", "a")
    for name in ("slow_cpu", "large_cpu"):
        suites.sharktank_quality(name)
    suites.sharktank_benchmark("large_cpu", golden_size={"a": 1})
    suites.sharktank_benchmark(
        "slow_cpu", golden_time_ms={"a": 1e-6}, golden_time_tolerance_multiplier={"a": 1}
    )
    records = suites.run("sharktank/benchmarks", retries=2).records
    assert [len(record.retried_failures) for record in records] == [0, 2]
    update = plan_update(records)
    assert not update.edits
    assert "edit sharktank/benchmarks/net/large_cpu.json" in update.left_alone[0]


def test_each_format_has_its_own_statistic():
    times = [3.0, 1.0, 2.0]
    assert [TimingRule(name).time_of(times) for name in ("minimum", "mean", "first")] == [1, 2, 3]


def test_pipelines_splats_and_expected_failures(suites):
    pipeline = {"pipeline_mlir": suites.twice, "pipeline_compiler_flags": CPU_FLAGS}
    squared = [{"source": suites.serve("z.npy", npy((X * [4, 9, 16, 25]).astype("f4")))}]
    suites.sharktank_quality(
        "linked_cpu", **pipeline, add_pipeline_module=True, run_function="twice", outputs=squared
    )
    suites.sharktank_quality("beside_cpu", **pipeline)
    zeros = [{"source": suites.serve("zeros.bin", bytes(16)), "value": "4xf32"}]
    suites.sharktank_quality("splats_cpu", real_weights=None, outputs=zeros)
    suites.sharktank_quality("wrong_cpu", outputs=zeros)
    suites.sharktank_quality("known_cpu", outputs=zeros, run_test_expecting_to_fail=True)
    suites.sharktank_quality("compiled_cpu", compile_only=True, device=None)
    assert verdicts(suites.run("sharktank")) == {
        "beside_cpu": "passed, verified",
        "beside_cpu_pipeline": "passed, compiled",
        "compiled_cpu": "passed, compiled",
        "known_cpu": "expected failure, compiled",
        "linked_cpu": "passed, verified",
        "splats_cpu": "passed, verified",
        "wrong_cpu": "wrong numbers",
    }


def test_an_end_to_end_benchmark_links_the_quality_tests_modules(suites):
    suites.sharktank_quality()
    (external := suites.root / "test_suite_files").mkdir()
    (external / "pipeline.mlir").write_text(TWICE)
    suites.sharktank_benchmark(
        "e2e_cpu",
        modules=["net_scale"],
        compilation_required=True,
        mlir_file_name="pipeline.mlir",
        compile_flags=CPU_FLAGS,
        function_run="twice",
    )
    (record,) = suites.run("sharktank/benchmarks").records
    assert record.outcome == "passed"
    assert record.figures["ms"] > 0


def test_the_environment_chooses_files_chip_and_tuner_file(suites, monkeypatch):
    suites.sharktank_quality()
    suites.sharktank_quality(
        "scale_rocm",
        compiler_flags=["--iree-hal-target-device=hip"],
        device="hip",
        tuner_file={"mi308": "spec.mlir"},
    )
    suites.sharktank_benchmark("scale_rocm", device="hip", specific_chip_to_ignore=["gfx90a"])
    assert suites.cases("sharktank")["scale_rocm"].skip == "BACKEND=cpu leaves out rocm"

    for name, value in {"BACKEND": "rocm", "ROCM_CHIP": "gfx90a", "SKU": "mi250"}.items():
        monkeypatch.setenv(name, value)
    results = suites.run("sharktank", skip_all_runs=True)
    assert verdicts(results) == {
        "scale_cpu": "skipped, nothing",
        "scale_rocm": "passed, compiled",
        "scale_rocm_benchmark": "skipped, nothing",
    }
    assert results.records[-1].config == "net.scale_rocm.gfx90a.mi250.hip"
    assert results.records[-1].compile_flags[-1] == "--iree-rocm-target=gfx90a"

    monkeypatch.setenv("SKU", "mi308")
    flags = suites.cases("sharktank")["scale_rocm"].own_config.settings["iree_compile_flags"]
    assert flags[1].endswith(
        "transform-dialect-library=" + str(suites.root / "sharktank/quality_tests/net/spec.mlir")
    )


def test_files_under_iree_test_files_are_not_fetched(suites, server, monkeypatch):
    monkeypatch.setenv("IREE_TEST_FILES", str(suites.root / "kept"))
    for url in (suites.scale, suites.x, suites.y, suites.weights):
        group = "shared" if url == suites.weights else "net_scale"
        (folder := suites.root / "kept/artifacts" / group).mkdir(parents=True, exist_ok=True)
        (folder / url.rpartition("/")[2]).write_bytes(server.files[url.split("/", 3)[3]])
    suites.sharktank_quality(custom_real_weights_group="shared")
    assert verdicts(suites.run("sharktank")) == {"scale_cpu": "passed, verified"}
    assert not server.requests


def test_a_test_with_only_a_modules_keys_does_not_vanish(suites):
    suites.sharktank_quality()
    keys = {"mlir": suites.scale, "compiler_flags": CPU_FLAGS, "compile_onyl": True}
    suites.write("sharktank/quality_tests/net/slip_cpu.json", **keys)
    assert "did you mean 'compile_only'" in suites.cases("sharktank")["slip_cpu"].problem


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "other_cpu"}, "no quality test defines the module net_other for cpu"),
        ({"golden_time_ms": {"mi250": 1}}, "multiplier has no entry for 'mi250'"),
        ({"golden_dispatches": {}}, "did you mean 'golden_dispatch'"),
        ({"function_run": None}, "the key 'function_run' is missing"),
    ],
)
def test_a_benchmark_that_cannot_be_judged_is_an_error(suites, changes, message):
    suites.sharktank_quality()
    suites.sharktank_benchmark(**changes)
    (case,) = suites.cases("sharktank/benchmarks").values()
    assert message in case.problem


def test_a_malformed_test_keeps_its_mark(suites):
    suites.sharktank_quality("bad_cpu", inptus=[])
    suites.sharktank_benchmark("orphan_cpu")
    cases = suites.cases("sharktank").values()
    assert [(case.marks, bool(case.problem)) for case in cases] == [
        (("benchmark",), True),
        (("quality",), True),
    ]
