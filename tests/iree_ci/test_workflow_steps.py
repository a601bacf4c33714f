"""The commands of IREE's workflows with `mlassay run` for `pytest`, and triage of their tests."""

import json
import os
import shlex
import subprocess

import pytest

import mlassay as api
from iree_ci_suites import HIP_FLAGS, QUICK, verdicts
from mlassay.backends.iree.backend import IreeBackend
from mlassay.cases.walk import cases_at
from mlassay.perf.history.entries import entries_of
from mlassay.records import read_results
from mlassay.spec.cases import FileFinder
from mlassay.system.cache import Cache
from support import CHECKOUT, CPU_FLAGS, mlassay_command, write_config

VAE = CHECKOUT / "suites/sdxl/tiny/vae_decoder"
VAE_FLAGS = [*CPU_FLAGS[:2], "--iree-llvmcpu-target-cpu=host"]


def step(command, **variables):
    """Run a step as it is written, without the --results-file that our other tests add."""
    done = subprocess.run(
        mlassay_command("run", *shlex.split(command)),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def vae(suites, shared_cache):
    """Serve the tiny VAE decoder, its seeded weights and PyTorch's image for them."""
    case = cases_at(VAE)[0]
    invocation = case.load_invocation(FileFinder(case, Cache(shared_cache)))
    source = (VAE / "model.mlir").read_text().replace('"vae"::', '"model"::')
    files = {
        "model.mlir": source,
        "weights.safetensors": invocation.weights[0].source.read_bytes(),
        "latents.bin": invocation.arguments[0].value.tobytes(),
        "image.bin": invocation.references[0].values.astype("f2").tobytes(),
    }
    return {
        name.partition(".")[0]: suites.serve(f"vae/{name}", data) for name, data in files.items()
    }


def test_sdxl_through_the_steps_of_both_model_formats(suites, vae):
    latents, image, threshold = "1x4x16x16xf16", "1x3x128x128xf16", "--expected_f16_threshold=0.04f"
    module = suites.module("vae", vae["model"], VAE_FLAGS)
    common = {"modules": [module], "inputs": [{"url": vae["latents"], "value": latents}]}
    suites.torch_model(
        "quality",
        **common,
        flags=[threshold],
        weights=[{"type": "url", "scope": "model", "url": vae["weights"]}],
        expected_outputs=[{"url": vae["image"], "value": image}],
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
    assert "| 1,000 |" in (suites.root / "out/job_summary.md").read_text()
    assert not (suites.root / "step.md").exists()  # The workflow appends job_summary.md itself.
    assert "exitstatus" in json.loads((suites.root / "log.json").read_text().splitlines()[-1])
    rows = [row for entry in entries_of(results) for row in entry.rows]
    assert [row.name for row in rows if row.ms] == ["net/benchmark"]

    suites.sharktank_quality(
        "vae_cpu",
        mlir=vae["model"],
        compiler_flags=VAE_FLAGS,
        real_weights=vae["weights"],
        inputs=[{"source": vae["latents"], "value": latents}],
        outputs=[{"source": vae["image"], "value": image}],
        threshold_args=[threshold],
    )
    suites.sharktank_benchmark(
        "vae_cpu",
        inputs=[latents],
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
        "vae_cpu": "passed, verified",
        "vae_cpu_benchmark": "passed, ran unchecked",
    }
    assert len(results.records[0].goldens) == 3
    assert all(s.cached for r in results.records for s in r.steps if s.stage == "compile")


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


def test_the_triage_command_of_a_red_test_writes_a_reproducer(suites, mlassay):
    suites.torch_model("wrong", expected_outputs=[{"value": "4xf32=1"}])
    (suites.root / "torch_models/net/modules").rename(suites.root / "modules")
    (suites.root / "apart/net").mkdir(parents=True)
    (suites.root / "modules").rename(suites.root / "apart/net/modules")
    (record,) = api.run("torch_models", module_directory="apart").records
    done = mlassay(*shlex.split(record.triage_command)[1:])
    assert done.code == 0, done.output
    assert "fails in the same way" in done.output


def test_flags_are_bisected_against_the_tests_own(suites, mlassay):
    breaking = "--iree-llvmgpu-enable-prefetch"
    test = suites.torch_model("broken", modules=[suites.module(flags=[*CPU_FLAGS, breaking])])
    done = mlassay("bisect", "flags", test, "--config-files", write_config(suites.root / "ok.json"))
    assert f"add {breaking}" in done.output
