"""The commands of IREE's workflows with `mlassay run` for `pytest`, and triage of their tests."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save

import mlassay as api
from iree_ci_suites import HIP_FLAGS, QUICK, verdicts
from mlassay.backends.iree.backend import IreeBackend
from mlassay.cases.case import FileFinder
from mlassay.cases.walk import cases_at
from mlassay.cli.main import main
from mlassay.history.store import entries_of
from mlassay.numerics.element_types import describe
from mlassay.records import read_results
from mlassay.storage.cache import Cache
from support import CHECKOUT, CPU_FLAGS, run_module, write_config

ENCODERS = CHECKOUT / "suites/sdxl/tiny/prompt_encoder"
HOST_FLAGS = [*CPU_FLAGS[:2], "--iree-llvmcpu-target-cpu=host"]


def step(command, **variables):
    """Run a step as it is written, without the --results-file that our other tests add."""
    code, output = run_module(Path.cwd(), ["mlassay", "run", *shlex.split(command)], variables)
    assert code == 0, output


@pytest.fixture
def clip(suites, shared_cache):
    """Serve the tiny prompt encoders, their seeded weights in one scope, and PyTorch's outputs."""
    case = cases_at(ENCODERS)[0]
    invocation = case.load_invocation(FileFinder(case, Cache(shared_cache)))
    source = re.sub(r'"(\w+)"::"', r'"model"::"\1.', (ENCODERS / "model.mlir").read_text())
    weights = {
        f"{scope.scope}.{name}": tensor
        for scope in invocation.weights
        for name, tensor in load_file(scope.source).items()
    }

    def served(name, tensor):
        url = suites.serve(f"clip/{name}.bin", tensor.tobytes())
        return url, describe(tensor.shape, tensor.dtype)

    atol = max(reference.tolerance.atol for reference in invocation.references)
    return SimpleNamespace(
        mlir=suites.serve("clip/model.mlir", source),
        weights=suites.serve("clip/weights.safetensors", save(weights)),
        inputs=[served(argument.name, argument.value) for argument in invocation.arguments],
        outputs=[served(r.name, r.values.astype(r.dtype)) for r in invocation.references],
        threshold=f"--expected_f16_threshold={atol}f",
    )


@pytest.mark.slow
def test_sdxl_through_the_steps_of_both_model_formats(suites, clip):
    module = suites.module("clip", clip.mlir, HOST_FLAGS)
    inputs = [{"url": url, "value": value} for url, value in clip.inputs]
    common = {"modules": [module], "inputs": inputs}
    suites.torch_model(
        "quality",
        **common,
        flags=[clip.threshold],
        weights=[{"type": "url", "scope": "model", "url": clip.weights}],
        expected_outputs=[{"url": url, "value": value} for url, value in clip.outputs],
    )
    random = [{"type": "random", "scope": "model", "module": module, "seed": 1}]
    suites.torch_model("benchmark", "benchmark", **common, weights=random, golden_time_ms=1e5)
    suites.torch_model("compstat", "compstat", module=module, golden_dispatch_count=1000)
    suites.torch_model("on_gpu", markers=["hip"], run_args=["--device=hip://99"])
    suites.write("harness/examples/broken.json", type="quality", markers=["cpu"])
    step(
        "harness -rpFe --log-cli-level=info -o log_cli=True --durations=0 --timeout=1200 "
        "--capture=no --test-file-directory=torch_models --module-directory=torch_models "
        "--external-file-directory=. --artifact-directory=kept --cache-modules "
        "--job-summary-path=out --report-log=log.json -m cpu",
        GITHUB_STEP_SUMMARY="step.md",
    )
    results = read_results(suites.root / "out/job_summary.json")
    assert verdicts(results) == {
        "benchmark": "passed, ran unchecked",
        "compstat": "passed, compiled",
        "quality": "passed, verified",
    }
    assert not any(record.warnings for record in results.records)
    assert "| 1,000 |" in (suites.root / "out/job_summary.md").read_text()
    assert not (suites.root / "step.md").exists()  # The workflow appends job_summary.md itself.
    assert "exitstatus" in json.loads((suites.root / "log.json").read_text().splitlines()[-1])
    rows = [row for entry in entries_of(results) for row in entry.rows]
    assert [row["name"] for row in rows if row["ms"]] == ["net/benchmark"]

    suites.sharktank_quality(
        "clip_cpu",
        mlir=clip.mlir,
        compiler_flags=HOST_FLAGS,
        real_weights=clip.weights,
        inputs=[{"source": url, "value": value} for url, value in clip.inputs],
        outputs=[{"source": url, "value": value} for url, value in clip.outputs],
        threshold_args=[clip.threshold],
    )
    suites.sharktank_benchmark(
        "clip_cpu",
        inputs=[value for _, value in clip.inputs],
        benchmark_flags=[*QUICK, "--device_allocator=caching"],
        golden_time_ms={"cpu": 1e5},
        golden_time_tolerance_multiplier={"cpu": 1.1},
        golden_dispatch={"cpu": 1000},
        golden_size={"cpu": 1e7},
    )
    variables = {"BACKEND": "cpu", "SKU": "cpu", "ROCM_CHIP": "none", "JOB_SUMMARY_PATH": "out"}
    step("harness --retries=7 --timeout=600 --test-file-directory=sharktank", **variables)
    results = read_results(suites.root / "out/job_summary.json")
    assert verdicts(results) == {
        "clip_cpu": "passed, verified",
        "clip_cpu_benchmark": "passed, ran unchecked",
    }
    assert len(results.records[0].goldens) == 3
    assert all(s.cached for r in results.records for s in r.steps if s.stage == "compile")


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_selected_test_without_its_device_stops_the_run(suites, mlassay, workers):
    suites.torch_model("on_cpu")
    module = suites.module("gpu", flags=HIP_FLAGS)
    suites.torch_model("on_gpu", modules=[module], run_args=["--device=hip://99"])
    done = mlassay("run", "torch_models", "-n", workers)
    assert done.code == 4, done.output
    assert "on_gpu.json" in done.output
    assert "--skip-all-runs" in done.output
    assert not done.results.records
    assert not suites.server.requests


@pytest.mark.slow
def test_each_distinct_set_is_probed_once(suites, monkeypatch):
    probed, probe = [], IreeBackend.probe

    def counting(backend, *arguments, **keywords):
        probed.append(backend.config.name)
        return probe(backend, *arguments, **keywords)

    monkeypatch.setattr(IreeBackend, "probe", counting)
    suites.torch_model("a")
    suites.torch_model("b", modules=[suites.module("same_flags")])
    suites.torch_model("c", flags=["--device_allocator=caching"])
    results = suites.run("torch_models")
    assert results.green
    assert probed == [results.records[0].config, results.records[2].config]
    assert len(set(probed)) == 2


@pytest.mark.slow
def test_a_bundle_carries_modules_with_their_own_flags(suites):
    modules = [suites.module(), suites.module("twice", suites.twice, [*CPU_FLAGS, "--verify=true"])]
    suites.torch_model("linked", modules=modules, flags=["--function=twice"], expected_outputs=None)
    suites.torch_model("count", "compstat", golden_dispatch_count=0)
    suites.run("torch_models", skip_all_runs=True, write_bundle="bundle")
    assert verdicts(suites.run("torch_models", bundle="bundle", cache_dir="empty")) == {
        "count": "over the golden value for dispatches",
        "linked": "passed, ran unchecked",
    }
    assert not (suites.root / "empty/v1/compiled").exists()


@pytest.mark.slow
def test_a_red_test_names_all_that_a_reproducer_needs(suites, capsys):
    suites.torch_model("wrong", expected_outputs=[{"value": "4xf32=1"}])
    (suites.root / "torch_models/net/modules").rename(suites.root / "modules")
    (suites.root / "apart/net").mkdir(parents=True)
    (suites.root / "modules").rename(suites.root / "apart/net/modules")
    (record,) = api.run("torch_models", module_directory="apart").records
    arguments = shlex.split(record.triage_command.removeprefix("mlassay bisect layers"))
    assert main(["repro", *arguments]) == 0
    assert "fails in the same way" in capsys.readouterr().out


def test_flags_are_bisected_against_the_tests_own(suites, capsys):
    breaking = "--iree-llvmgpu-enable-prefetch"
    test = suites.torch_model("broken", modules=[suites.module(flags=[*CPU_FLAGS, breaking])])
    good = write_config(suites.root / "good.json")
    assert main(["bisect", "flags", str(test), "--config-files", str(good)]) == 0
    assert f"add {breaking}" in capsys.readouterr().out
