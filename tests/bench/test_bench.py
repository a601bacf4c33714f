"""`mlassay bench` on the real compiler and its real timer."""

import json
from dataclasses import replace

import pytest

from mlassay.backends.iree.backend import IreeBackend
from mlassay.backends.iree.timing import BenchmarkReport
from mlassay.backends.iree.tools import find_tool
from mlassay.bench.results import read_run
from mlassay.cases.suite import NO_DIRECTORIES
from mlassay.config.configs import load_configs
from mlassay.plugin.selection import Selection
from mlassay.records import Outcome
from mlassay.storage.cache import Cache
from plugin.test_users_formats import write_case_list
from support import ABS, CHECKOUT, WRONG, write_case, write_config

QUICK = ("--config-files", "cpu.json", "--budget", "0.05", "--baselines", "baselines")


@pytest.fixture
def bench(command, tmp_path):
    write_config(tmp_path / "cpu.json")
    write_case(tmp_path / "cases/abs")

    def run(*options, path="cases"):
        done = command("bench", path, *QUICK, "--results-file", "new.json", *options)
        results = tmp_path / "new.json"
        found = read_run(results).benchmarks if results.exists() else []
        return done, {benchmark.record.case.rpartition("/")[2]: benchmark for benchmark in found}

    return run


def tools_with_timer(folder, script):
    """Make an --iree-bin-dir whose timer runs a shell fragment before the real one."""
    folder.mkdir()
    for name in ("iree-compile", "iree-run-module", "iree-dump-module", "iree-benchmark-module"):
        before = script if name == "iree-benchmark-module" else ""
        (folder / name).write_text(f'#!/bin/sh\n{before}\nexec "{find_tool(name, None)}" "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def test_an_old_build_that_no_config_uses_is_refused(bench, tmp_path):
    done, found = bench("--against-migraphx-root", tmp_path)
    assert (done.code, found) == (4, {})


@pytest.mark.slow
def test_a_case_is_verified_timed_and_described(bench, tmp_path):
    done, found = bench("--summary-file", "summary.md")
    benchmark, summary = found["abs"], (tmp_path / "summary.md").read_text()
    low, high = benchmark.latency.interval_ms
    assert done.code == 0
    assert len(benchmark.samples_ms) >= 3
    assert 0 < low <= high
    assert benchmark.latency.inferences_per_second == 1000 / benchmark.latency.median_ms
    assert benchmark.record.dispatch_count == 1
    assert ["main_dispatch_0" in name for name in benchmark.kernels_ms] == [True]
    assert summary.startswith("## ⚪ 1 benchmark: 1 no baseline")
    facts = ("iree-benchmark-module", "--device=local-sync", benchmark.record.binary_sha256)
    assert all(fact in summary for fact in (*facts, benchmark.record.stack.compiler_version))


@pytest.mark.slow
def test_another_stack_is_timed_with_its_kernels_and_memory(command, tmp_path):
    case = CHECKOUT / "suites/quantization/float/matmul"
    options = ("--budget", "20", "--precision", "1000")  # Few processes, long enough to sample.
    config = ("--config-files", "onnxruntime_cpu_default", "--baselines", "baselines")
    assert command("bench", case, *config, *options, "--results-file", "new.json").code == 0
    (benchmark,) = read_run(tmp_path / "new.json").benchmarks
    assert benchmark.latency.median_ms > 0
    assert benchmark.kernels_ms
    assert benchmark.peak_memory_bytes > 1 << 20


def test_a_wrong_model_is_timed_and_keeps_its_verdict(bench, tmp_path):
    write_case(tmp_path / "cases/wrong", WRONG)
    done, found = bench(path="cases/wrong")
    assert (done.code, found["wrong"].wrong, bool(found["wrong"].samples_ms)) == (1, True, True)
    assert "not compared: output wrong" in done.out
    write_config(tmp_path / "cpu.json", expected_run_failures=["wrong"])
    done, found = bench("--update-baseline", path="cases/wrong")
    assert (done.code, found["wrong"].record.outcome) == (0, Outcome.EXPECTED_FAILURE)
    assert "1 with wrong output" in done.out
    assert not list(tmp_path.glob("baselines/*/*"))


def test_a_case_without_a_reference_is_labelled_unchecked(bench, tmp_path):
    write_case(tmp_path / "cases/blind", "--input=4xf32=1\n")
    bench("--update-baseline", path="cases/blind")
    done, found = bench(path="cases/blind")
    assert found["blind"].samples_ms
    assert "ran unchecked" in done.out
    assert "1 benchmark: 1 unchecked" in done.out


def test_counts_are_gated_without_a_device(bench, tmp_path):
    write_config(tmp_path / "cpu.json", iree_run_module_flags=["--device=absent"])
    assert bench("--skip-all-runs", "--update-baseline")[0].code == 0
    assert "1 unchanged" in bench("--skip-all-runs")[0].out
    path = tmp_path / "baselines/cpu/compile-only.json"
    path.write_text(path.read_text().replace('"dispatch_count": 1', '"dispatch_count": 0'))
    done, _ = bench("--skip-all-runs")
    assert done.code == 1
    assert "dispatches +1" in done.out


def test_updating_the_baselines_fails_if_nothing_was_tested(bench, server, tmp_path):
    flags = {"real": "--input=4xf32=@gone.bin"}
    write_case_list(tmp_path / "gone", ABS, flags, [server.url("gone.bin")])
    done, found = bench("--update-baseline", path="gone")
    assert (done.code, found["gone"].record.outcome) == (1, Outcome.SKIPPED)


@pytest.mark.slow
def test_two_compilers_take_turns_and_compare_gives_the_same_verdict(bench, command, tmp_path):
    log = tmp_path / "order"
    old = tools_with_timer(tmp_path / "old", f"printf o >> {log}")
    new = tools_with_timer(tmp_path / "new", f"printf n >> {log}")
    done, _ = bench(
        *("--iree-bin-dir", new, "--against-iree-bin-dir", old, "--judge-identical"),
        *("--against-results-file", "old.json"),
    )
    # Each side's second call is checked with the timer, and its timing starts with a pilot.
    assert log.read_text().startswith("oonn" + "oonn" + "no" + "on")
    assert "The two sides took turns" in done.out
    assert command("compare", "old.json", "new.json", "--judge-identical").out == done.out


def test_the_same_binary_under_another_config_is_no_regression(bench, tmp_path):
    write_config(tmp_path / "twin.json", config_name="twin")
    done, _ = bench("--against-config", "twin.json")
    assert done.code == 0
    assert "Unchanged: 1 identical binary" in done.out


@pytest.mark.parametrize(
    ("fault", "outcome", "cause"),
    [
        ("exit 0", Outcome.FAILED, "gave no time"),
        ("kill -SEGV $$", Outcome.FAILED, "crashed"),
        ("echo No space left on device; exit 1", Outcome.ERROR, "No space left"),
    ],
)
def test_a_broken_timer_is_red(bench, tmp_path, fault, outcome, cause):
    done, found = bench("--iree-bin-dir", tools_with_timer(tmp_path / "tools", fault))
    assert (done.code, found["abs"].record.outcome, found["abs"].latency) == (1, outcome, None)
    assert cause in done.out


def test_a_timer_that_cannot_profile_still_times(bench, tmp_path):
    refusal = 'case "$*" in *--dispatch_statistics*) echo "FLAGS ERROR" >&2; exit 1;; esac'
    _, found = bench("--iree-bin-dir", tools_with_timer(tmp_path / "tools", refusal))
    assert found["abs"].samples_ms
    assert found["abs"].kernels_ms == {}


def test_sampling_stops_once_the_interval_is_tight(bench, monkeypatch):
    real = IreeBackend.measure

    def steady(self, job, program, invocation, seconds):
        return replace(real(self, job, program, invocation, 0.0001), latencies_ms=(2.0,) * 2000)

    monkeypatch.setattr(IreeBackend, "measure", steady)
    _, found = bench("--budget", "200")
    assert (found["abs"].precise, found["abs"].samples_ms) == (True, [[2.0] * 500] * 10)


def test_an_interrupt_keeps_what_was_measured_and_marks_the_run(bench, tmp_path, monkeypatch):
    write_case(tmp_path / "cases/later")
    real = IreeBackend.measure

    def interrupted(self, job, *more):
        if job.case.folder.name == "later":
            raise KeyboardInterrupt
        return real(self, job, *more)

    monkeypatch.setattr(IreeBackend, "measure", interrupted)
    done, found = bench()
    assert (done.code, list(found)) == (2, ["abs"])
    assert "Unfinished run" in done.out


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("absent", (), "no such file or folder"),
        ("cases", ("--summary-file", "cases"), "cannot write the file"),
        ("cases", ("--report-file", "cases"), "cannot write the file"),
        (CHECKOUT / "configs", (), "no case found"),
        (CHECKOUT / "suites/sdxl/full", (), "add --full"),
        ("cases", ("--against-config", "cpu.json", "--update-baseline"), "drop --update-baseline"),
    ],
)
def test_a_run_that_would_measure_nothing_is_refused(bench, path, options, cause):
    done, found = bench(*options, path=path)
    assert (done.code, found) == (4, {})
    assert cause in done.err


def test_each_row_is_read_in_its_own_unit():
    rows = [
        {"name": "BM_main/real_time", "run_type": "iteration", "real_time": 2, "time_unit": unit}
        for unit in ("ns", "us", "ms", "s")
    ]
    rows += [rows[2] | {"run_type": "aggregate"}, rows[1] | {"name": "BM_main/conv", "calls": 1}]
    report = BenchmarkReport.model_validate_json(json.dumps({"benchmarks": rows}))
    assert report.latencies_ms == [2e-6, 2e-3, 2, 2000]
    assert report.kernels_ms == {"conv": 2e-3}


@pytest.mark.slow
def test_only_the_selected_pairs_of_case_and_config_are_taken(command, tmp_path):
    for case, config in (("abs", "one"), ("neg", "two")):
        write_case(tmp_path / "cases" / case)
        write_config(tmp_path / f"{config}.json", config_name=config)
    options = (
        "--config-files",
        "one.json",
        "two.json",
        "--skip-all-runs",
        "--results-file",
        "r.json",
    )
    command("bench", "cases", *options, "-k", "(abs and one) or (neg and two)")
    labels = [benchmark.record.label for benchmark in read_run(tmp_path / "r.json").benchmarks]
    assert labels == ["abs [one]", "neg [two]"]


def test_a_layer_can_be_named_as_its_record_names_it(tmp_path):
    name = "layer_norm_f16_m154_n768_bias"
    path = CHECKOUT / "suites/sdxl/layers/prompt_encoder" / name
    selection = Selection([str(path)], "", Cache(tmp_path), NO_DIRECTORIES)
    assert [case.variant for case in selection.under(load_configs(["iree_cpu_default"]))] == [name]
