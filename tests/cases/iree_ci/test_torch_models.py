import hashlib
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iree_ci_suites import HIP_FLAGS, SCALE, W, X, npy, verdicts
from mlassay.cases.iree_ci.made_weights import parameters_of
from mlassay.errors import BadFileError, UnfitError
from support import CHECKOUT, CPU_FLAGS


def test_goldens_are_upper_limits(suites):
    suites.torch_model("at_limit", "compstat", golden_dispatch_count=1, golden_binary_size=1e6)
    suites.torch_model("count", "compstat", golden_dispatch_count=0)
    suites.torch_model("size", "compstat", golden_binary_size=100)
    suites.torch_model("time", "benchmark", golden_time_ms=1e-6)
    suites.torch_model("slack", "benchmark", golden_time_ms=1e-6, tolerance_factor=1e12)
    results = suites.run("torch_models")
    assert verdicts(results) == {
        "at_limit": "passed, compiled",
        "count": "over the golden value for dispatches",
        "size": "over the golden value for size",
        "time": "over the golden value for time",
        "slack": "passed, ran unchecked",
    }
    count, *_ = (record for record in results.records if record.failure)
    assert "golden_dispatch_count in count.json" in count.failure.details
    assert all(record.figures["ms"] > 0 for record in results.records if record.run_requested)
    assert suites.run("torch_models", ignore_goldens=True).green

    compiled = verdicts(suites.run("torch_models", skip_all_runs=True))
    assert compiled["count"] == "over the golden value for dispatches"
    assert compiled["time"] == "passed, compiled"


def test_thresholds_are_honoured_and_a_weak_one_is_flagged(suites):
    off = [{"url": suites.serve("off.npy", npy(X * W + 0.5))}]
    for name, threshold in (("tight", "0.4f"), ("enough", "0.6f"), ("weak", "99")):
        flags = [f"--expected_f32_threshold={threshold}"]
        suites.torch_model(name, flags=flags, expected_outputs=off)
    results = suites.run("torch_models")
    assert verdicts(results) == {
        "enough": "passed, verified",
        "tight": "wrong numbers",
        "weak": "passed, ran unchecked",
    }
    assert [r.variant for r in results.records if "all zeros" in str(r.unchecked)] == ["weak"]


@pytest.mark.slow
def test_modules_keep_their_own_flags_and_are_compiled_once(suites):
    second = suites.module(
        "twice", suites.twice, [*CPU_FLAGS, "--iree-vm-bytecode-module-strip-source-map"]
    )
    suites.torch_model("alone")
    suites.torch_model(
        "linked",
        modules=[suites.module(), second],
        flags=["--function=twice"],
        expected_outputs=[{"value": "4xf32=4 -18 48 -100"}],
    )
    suites.torch_model("second", "compstat", module=second)
    records = suites.run("torch_models", no_compile_cache=True).records
    assert [record.outcome for record in records] == ["passed"] * 3
    compiles = [[s.cached for s in r.steps if s.name == "iree-compile"] for r in records]
    assert compiles == [[False], [True, False], [True]]
    assert [record.config for record in records] == [
        "net.scale.local-sync",
        "net.scale+twice.local-sync",
        "net.twice",
    ]


def test_a_tuning_spec_is_found_in_the_external_directory(suites):
    spec = (CHECKOUT / "tests/backends/iree/matmul_spec.mlir").read_text()
    flags = [*HIP_FLAGS, "--iree-codegen-tuning-spec-path=spec.mlir"]
    suites.torch_model("tuned", "compstat", module=suites.module(flags=flags))
    with pytest.raises(UnfitError, match=r"spec\.mlir, which is missing"):
        suites.run("torch_models")
    (external := suites.root / "else where").mkdir()
    (external / "spec.mlir").write_text(spec)
    (record,) = suites.run("torch_models", external_file_directory=external).records
    assert record.outcome == "passed"
    assert f"--iree-codegen-tuning-spec-path={external}/spec.mlir" in record.compile_flags


def test_random_weights_are_numpys_draws_for_the_seed(suites):
    drawn = np.random.default_rng(7).normal(0, 0.01, 4).astype(np.float32)
    for name, seed in (("same", 7), ("other", 8)):
        suites.torch_model(
            name,
            weights=[{"type": "random", "scope": "model", "module": suites.module(), "seed": seed}],
            expected_outputs=[{"url": suites.serve("drawn.npy", npy(X * drawn))}],
        )
    expected = {"other": "wrong numbers", "same": "passed, verified"}
    assert verdicts(suites.run("torch_models")) == expected


def test_files_in_the_artifact_folder_are_not_fetched(suites, server):
    (azure := suites.root / "kept/azure").mkdir(parents=True)
    manifest = {}
    for index, (name, content) in enumerate(server.files.items()):
        manifest[server.url(name)] = f"{index}.{name.rpartition('.')[2]}"
        (azure / manifest[server.url(name)]).write_bytes(content)
    (azure / "manifest.json").write_text(json.dumps(manifest))
    (azure / manifest[suites.x]).write_bytes(b"")  # What an interrupted download leaves.
    suites.torch_model("quality")
    assert suites.run("torch_models", artifact_directory=azure.parent).green
    assert [server.url(name) for name, _ in server.requests] == [suites.x]


@pytest.mark.parametrize(("source", "used"), [(SCALE, True), ("an older source", False)])
def test_kept_random_weights_are_used_if_they_are_for_this_source(suites, source, used):
    (kept := suites.root / "artifacts/random_irpa/net/modules/scale").mkdir(parents=True)
    (kept / "param_7.irpa").write_bytes(b"damaged")
    (kept / "param_7.irpa.md5").write_bytes(hashlib.md5(source.encode()).digest())
    weights = [{"type": "random", "scope": "model", "module": suites.module(), "seed": 7}]
    suites.torch_model("random", weights=weights, expected_outputs=None)
    assert suites.run("torch_models").green is not used


def test_a_file_that_cannot_be_fetched_is_an_error_and_no_skip(suites):
    suites.torch_model("gone", expected_outputs=[{"url": suites.server.url("gone.npy")}])
    (record,) = suites.run("torch_models").records
    assert record.outcome == "error"
    assert "404" in record.failure.cause


def test_pytests_own_markers_keep_their_meaning(suites):
    suites.torch_model("skipped", markers=["skip"])
    suites.torch_model("failing", markers=["xfail"], expected_outputs=[{"value": "4xf32=0"}])
    assert verdicts(suites.run("torch_models")) == {
        "failing": "expected failure, compiled",
        "skipped": "skipped, nothing",
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "qualty"}, "type: Input should be 'quality'"),
        ({"type": None}, "the key 'type' is missing"),
        ({"markers": None}, "the key 'markers' is missing"),
        ({"expected_output": []}, "did you mean 'expected_outputs'"),
        ({"type": "benchmark"}, "a benchmark compares nothing"),
        ({"golden_time_ms": 1}, "unknown key 'golden_time_ms'"),
        ({"modules": ["net/modules/scael"]}, "did you mean 'scale'"),
        ({"inputs": [{}]}, "give a 'url', a 'value' or both"),
        ({"inputs": [{"value": "4xf33"}]}, "unknown element type 'f33'"),
        ({"inputs": [{"url": "x.bin"}]}, "address of a file"),
        ({"weights": [{"type": "random", "scope": "m", "seed": 1}]}, "need the key 'module'"),
        ({"run_args": ["--expected_f16_treshold=1"]}, "did you mean 'expected_f16_threshold'"),
        ({"run_args": ["--expected_f16_threshold=inf"]}, "not a finite threshold"),
    ],
)
def test_a_slip_is_an_error_of_that_test_alone(suites, changes, message):
    suites.torch_model("good")
    suites.torch_model("bad", **changes)
    cases = suites.cases("torch_models")
    assert message in cases["bad"].problem
    assert cases["good"].problem is None
    assert not suites.server.requests


def test_naming_a_file_leaves_out_its_neighbours(suites):
    suites.torch_model("one")
    suites.torch_model("other")
    assert list(suites.cases("torch_models/net/one.json")) == ["one"]


def test_a_damaged_file_does_not_vanish_and_other_json_is_left_alone(suites):
    text = suites.torch_model("windows").read_text()
    folder = suites.root / "torch_models/net"
    (folder / "windows.json").write_text(text, "utf-8-sig", newline="\r\n")
    (folder / "cut.json").write_text(text[:-20])
    (folder / "empty.json").write_text("")
    (folder / "wide.json").write_text(text, "utf-16")
    suites.write("torch_models/net/package.json", type="module", scripts={"markers": "modules"})
    cases = suites.cases("torch_models")
    assert sorted(cases) == ["cut", "empty", "wide", "windows"]
    assert all("not valid JSON5" in cases[name].problem for name in ("cut", "empty"))
    assert "save the file as UTF-8" in cases["wide"].problem
    assert cases["windows"].problem is None


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.just("--input=@"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["url", "value", "type", "scope"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["type", "markers", "modules", "weights", "inputs", "run_args"]), _VALUES)
def test_any_value_of_any_key_gives_one_case(suites, key, value):
    suites.torch_model("odd", **{key: value})
    assert list(suites.cases("torch_models")) == ["odd"]


def test_parameters_are_read_from_text_only(tmp_path):
    (source := tmp_path / "model.mlir").write_text(
        '#stream.parameter.named<"a"> : tensor<2x3xbf16>\n'
        '#flow.parameter.named<"s"::"b.c"> : tensor<i8>\n'
        '#flow.parameter.named<"a"> : tensor<2x3xbf16>'
    )
    found = [(p.name, p.shape, p.dtype) for p in parameters_of(source)]
    assert found == [("a", (2, 3), "bf16"), ("b.c", (), "i8")]
    source.write_bytes(b"ML\xefR\x01")
    with pytest.raises(BadFileError, match="bytecode"):
        parameters_of(source)


@pytest.mark.slow
def test_a_malformed_test_is_still_selected_by_its_markers(suites, mlassay):
    suites.torch_model("module", modules=["net/modules/absent"])
    suites.torch_model("key", markers=None, marker=["cpu"])
    suites.torch_model("excused", markers=["cpu", "xfail"], inptus=[])
    suites.torch_model("elsewhere", markers=["hip"], inptus=[])
    cut = suites.torch_model("cut")
    cut.write_text(cut.read_text()[:-20])
    done = mlassay("run", suites.root / "torch_models", "-m", "cpu and quality")
    found = {record.variant: record.outcome for record in done.results.records}
    assert found == dict.fromkeys(["module", "key", "excused", "cut"], "error")
    assert done.code == 1


def test_a_case_json_does_not_hide_the_tests_beside_it(suites):
    suites.torch_model("test")
    suites.write("torch_models/net/case.json", file_format="mlassay_case_v1", onnx="m.onnx")
    assert sorted(suites.cases("torch_models")) == ["net", "test"]


def test_a_large_test_file_is_read_or_else_is_an_error(suites):
    for name, mebibytes in (("small", 0), ("large", 2), ("huge", 17)):
        suites.torch_model(name)
        (file,) = suites.root.rglob(f"{name}.json")
        file.write_text(file.read_text().replace(",", "," + " " * (mebibytes << 20), 1))
    cases = suites.cases("torch_models")
    assert (cases["small"].problem, cases["large"].problem) == (None, None)
    assert "larger than the limit of 16 MiB" in cases["huge"].problem
    assert {"quality", "cpu"} <= set(cases["huge"].marks)
