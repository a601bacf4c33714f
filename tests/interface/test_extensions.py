"""The three open lists: back ends, case formats and metrics."""

import argparse
import ast
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import mlassay as public
from mlassay import metrics
from mlassay.backends.iree import tools
from mlassay.backends.iree.backend import IreeBackend
from mlassay.bench.results import read_run
from mlassay.cli.main import main
from mlassay.config.configs import load_config
from mlassay.history.store import read_file, stored_files
from mlassay.pipeline.next_step import command_for
from mlassay.pipeline.options import add_run_options, run_options
from support import CHECKOUT, write_case, write_config

EXAMPLE = CHECKOUT / "examples/plugin"


@pytest.mark.slow
def test_a_package_adds_a_back_end_and_a_case_format(tmp_path, mlassay, model):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", f"--target={tmp_path / 'site'}", source], check=True)
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    for name, y in (("right", 2 * x), ("wrong", 3 * x)):
        (folder := tmp_path / "suite" / name).mkdir(parents=True)
        shutil.copy(model, folder)
        np.savez(folder / "inputs.npz", x=x)
        np.savez(folder / "outputs.npz", y=y)
    (tmp_path / "mine.json").write_text(json.dumps({"config_name": "mine", "reference": {}}))

    configs = ["--config-files", "mine.json", "onnxruntime_cpu_default"]
    done = mlassay("run", "suite", *configs, "--summary-file", "summary.md", env=installed)
    summary = (tmp_path / "summary.md").read_text()
    assert "| right | ✅ verified | ✅ verified |" in summary, done.output
    assert "| wrong | ❌ failed at compare | ❌ failed at compare |" in summary
    advised = {record.config for record in done.results.records if record.triage_command}
    assert advised == {"onnxruntime_cpu_default"}  # The example writes no reproducers.

    # IREE takes its inputs by position, and this file has them in another order than the model.
    (folder := tmp_path / "swapped").mkdir()
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    graph = "main (float[2,4] a, float[2,4] b) => (float[2,4] y) { y = Sub(a, b) }"
    onnx.save(onnx.parser.parse_model(header + graph), folder / "model.onnx")
    np.savez(folder / "inputs.npz", b=x, a=3 * x)
    np.savez(folder / "outputs.npz", y=2 * x)
    assert mlassay("run", "swapped", env=installed).record.extent == "verified"

    timing = ["suite/right", *configs[:2], "--budget", "0.1", "--results-file", "times.json"]
    done = mlassay("bench", *timing, env=installed)
    assert done.code == 0, done.output
    (benchmark,) = read_run(tmp_path / "times.json").benchmarks
    assert "ReferenceEvaluator" in benchmark.timer
    assert benchmark.latency.median_ms > 0


def test_the_example_uses_public_names_only():
    used = set()
    for file in EXAMPLE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("mlassay"))
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "mlassay":
                used.add(node.attr)
    assert {"Backend", "Case"} < used <= set(public.__all__)


@pytest.mark.slow
def test_a_plug_in_that_cannot_be_loaded_stops_the_run(tmp_path, mlassay):
    (info := tmp_path / "site/broken-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mlassay.backends]\nlost = nowhere:Backend\n")
    case = write_case(tmp_path / "case")
    for command in ("run", "bench"):
        done = mlassay(command, case, env={"PYTHONPATH": str(info.parent)})
        assert done.code == 4
        assert "the entry point 'lost'" in done.output
        assert "Traceback" not in done.output


@pytest.mark.slow
def test_a_metric_is_one_row_and_the_code_that_measures_it(tmp_path, monkeypatch, capsys):
    row = metrics.Metric("fused_count", "fusions", metrics.Unit.COUNT, metrics.Direction.LOWER)
    real_compile, measured = IreeBackend.compile, [7]

    def compile_and_measure(backend, job):
        return replace(real_compile(backend, job), metrics={row.name: measured[0]})

    monkeypatch.setattr(IreeBackend, "compile", compile_and_measure)
    monkeypatch.chdir(tmp_path)
    subject = [
        str(write_case(tmp_path / "case")),
        "--config-files",
        str(write_config(tmp_path / "c.json")),
    ]
    bench = ["bench", *subject, "--skip-all-runs", "--baselines", "baselines"]
    metrics.METRICS.append(row)
    try:
        assert main([*bench, "--update-baseline"]) == 0
        measured[0] = 8
        assert main(bench) == 0
        measured[0] = 5
        assert main([*bench, "--results-file", "run.json"]) == 1
        assert main(["history", "add", "--history", "history", "run.json"]) == 0
        build = str(tools.find_tool("iree-compile", None).parent)
        assert main(["bisect", "step", *subject, "--by", "fusions", "--against", build]) == 0
    finally:
        metrics.METRICS.remove(row)
    printed = capsys.readouterr().out
    assert "Fusions" in printed
    assert "❌ fusions -2 since" in printed
    assert "good: 5 fusions" in printed
    (stored,) = read_file(stored_files(tmp_path / "history")[0])[1]
    assert stored["metrics"][row.name] == 5


def test_a_back_ends_option_may_have_the_value_0(tmp_path, monkeypatch):
    level = public.Option("--level", type=int)
    monkeypatch.setattr(IreeBackend, "options", (*IreeBackend.options, level))
    add_run_options((parser := argparse.ArgumentParser()).add_argument)
    options = run_options(parser.parse_args(["--level=0"]))
    assert options.toolchains.options == {"--level": 0}
    config = load_config(write_config(tmp_path / "c.json"))
    assert command_for("repro", "case", config, options).endswith(" --level 0")


@pytest.mark.slow
def test_a_back_end_that_raises_in_the_probe_ends_the_run_in_its_own_name(tmp_path, mlassay):
    write_case(tmp_path / "case")
    (tmp_path / "raising.py").write_text(
        "from mlassay.backends.iree.backend import IreeBackend\n"
        "IreeBackend.probe = lambda *_, **__: 1 / 0\n"
    )
    done = mlassay("run", "case", "-p", "raising", env={"PYTHONPATH": str(tmp_path)})
    assert (done.code, done.results.records) == (4, [])
    assert "a plug-in failed before the tests: ZeroDivisionError" in done.results.incomplete
