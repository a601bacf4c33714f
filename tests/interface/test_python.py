"""`mlassay.run`, `mlassay.add` and the `assay` fixture."""

import json
import subprocess
import sys

import numpy as np
import pytest

import mlassay
from mlassay.cli.main import main
from support import CHECKOUT, WRONG, run_mlassay, run_pytest, write_case, write_config

ORT = "onnxruntime_cpu_default"


def test_every_public_name_is_there_and_costs_nothing_until_used():
    assert all(getattr(mlassay, name) is not None for name in mlassay.__all__)
    code = "import sys, mlassay; sys.exit('numpy' in sys.modules or 'pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_model_is_added_and_verified(tmp_path, model):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    case = mlassay.add(model, to=tmp_path / "given", inputs=[x])
    assert np.array_equal(np.load(case / "output_0.npy"), 2 * x)
    sized = mlassay.add(str(model), to=tmp_path / "sized", dims={"batch": [1, 2]})
    results = mlassay.run(case, sized, configs=ORT)
    assert results.green
    assert [record.extent for record in results.records] == ["verified"] * 3
    with pytest.raises(mlassay.UnfitError, match="exists"):
        mlassay.add(model, to=case, inputs={"x": x})
    with pytest.raises(mlassay.UnfitError, match="2 inputs are given"):
        mlassay.add(model, to=tmp_path / "more", inputs=[x, x])


@pytest.mark.slow
def test_a_red_test_is_a_result_and_a_bad_request_is_an_error(tmp_path):
    case, configs = write_case(tmp_path / "case", WRONG), [write_config(tmp_path / "c.json")]
    results = mlassay.run(case, configs=configs, timeout=60)
    assert not results.green
    assert results.records[0].failure.kind is mlassay.FailureKind.WRONG_OUTPUT
    assert mlassay.run(case, configs=configs, skip_all_runs=True).records[0].extent == "compiled"
    with pytest.raises(TypeError, match="did you mean 'skip_all_runs'"):
        mlassay.run(case, configs=configs, skip_all_run=True)
    with pytest.raises(mlassay.UnfitError, match="--repeat"):
        mlassay.run(case, configs=configs, repeat=0)
    with pytest.raises(mlassay.BadFileError, match="no such file or folder"):
        mlassay.run(tmp_path / "absent")


@pytest.mark.slow
def test_running_a_case_never_imports_the_exporters(tmp_path):
    code = (
        "import sys, mlassay; from mlassay.cli.main import main;"
        f"code = main(['run', '-q', 'suites/quantization/float/matmul', '--config-files={ORT}']);"
        "sys.exit(code or 'mlassay.recipes' in sys.modules or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_bench_finds_a_bundled_suite_and_takes_the_options_of_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["--config-files", ORT, "--skip-all-runs", "--strict-checks"]
    assert main(["bench", "suites/quantization/float/matmul", *arguments]) == 0
    assert "quantization/float/matmul" in capsys.readouterr().out


@pytest.mark.slow
def test_the_help_of_run_starts_with_our_options(tmp_path):
    done = run_mlassay(tmp_path, "run", "--help")
    assert "warning :" not in done.output
    lines = done.output.splitlines()
    assert done.code == 0
    assert any("--config-files" in line for line in lines[:15])
    assert any("--maxfail" in line for line in lines)


USERS_TESTS = """
import numpy as np

def test_mine(assay):
    (record,) = assay("model.onnx", inputs=[np.ones((2, 4), np.float32)])
    assert record.extent == "verified"

def test_listed(assay):
    assay("model.onnx", dims={"batch": 1})

def test_ordinary():
    assert True
"""


@pytest.mark.slow
def test_the_fixture_tests_a_model_under_each_config_beside_other_tests(tmp_path, model):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["mlassay.plugin"]\n')
    (tmp_path / "test_models.py").write_text(USERS_TESTS)
    section = {"providers": ["CPUExecutionProvider"]}
    listed = {
        "config_name": "listed",
        "onnxruntime": section,
        "expected_run_failures": ["test_listed"],
    }
    (tmp_path / "listed.json").write_text(json.dumps(listed))
    done = run_pytest(tmp_path, "--summary-file=summary.md", "--config-files", ORT, "listed.json")
    assert "1 failed, 4 passed" in done.output, done.output
    summary = (tmp_path / "summary.md").read_text()
    assert summary.startswith("## ❌ 1 unexpected pass, 3 passed (3 verified)\n")
    assert "| test_models/test_mine | ✅ verified | ✅ verified |" in summary


@pytest.mark.slow
def test_a_test_file_may_load_the_plugin_itself(tmp_path, model, monkeypatch):
    monkeypatch.setenv("IREE_TEST_CONFIG_FILES", ORT)
    (tmp_path / "test_models.py").write_text(f'pytest_plugins = ["mlassay.plugin"]\n{USERS_TESTS}')
    command = [sys.executable, "-m", "pytest", "-q"]  # A fork has imported the plugin already.
    real = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert real.returncode == 0, real.stdout + real.stderr
    assert "2 passed (2 verified)" in real.stdout


def test_python_tests_beside_a_case_are_not_left_out(tmp_path):
    (tmp_path / "kernel.mlir").write_text("module {}")
    (tmp_path / "test_mine.py").write_text("def test_mine():\n    assert 1 == 2\n")
    done = run_pytest(tmp_path, "-p", "mlassay.plugin", "--config-files", ORT)
    assert "FAILED test_mine.py::test_mine" in done.output, done.output


WRONG_ONCE = """
from mlassay.backends.onnxruntime.backend import OnnxRuntimeBackend

calls, offsets = OnnxRuntimeBackend.calls, [0, 1]

def wrong_once(self, job, *rest):
    results = next(calls(self, job, *rest))
    yield [results[0] + offsets.pop()] if job.case.onnx else results

OnnxRuntimeBackend.calls = wrong_once

def test_mine(assay):
    assay("model.onnx", dims={"batch": 1})
"""


def test_retries_do_not_hide_wrong_numbers_from_the_fixture(tmp_path, model):
    (tmp_path / "test_models.py").write_text(WRONG_ONCE)
    done = run_pytest(tmp_path, "-p", "mlassay.plugin", "--retries=1", "--config-files", ORT)
    assert (done.code, "wrong numbers" in done.output) == (1, True), done.output


def test_full_size_models_are_not_left_out_in_silence():
    results = mlassay.run("suites/quantization/float/matmul", "suites/sdxl/full/unet", configs=ORT)
    assert len(results.records) == 1
    assert any("full=True" in warning for warning in results.warnings)


def records_of(folder, tests):
    (folder / "test_models.py").write_text(f"import pytest\n{tests}")
    run_pytest(folder, "-p", "mlassay.plugin", "--results-file=r.json", "--config-files", ORT)
    return mlassay.read_results(folder / "r.json").records


def test_a_projects_own_failing_test_gets_no_record(tmp_path):
    assert records_of(tmp_path, "def test_ordinary():\n    assert 1 == 2\n") == []


PARAMETRIZED = """
@pytest.mark.parametrize(("name", "axis"), [("model", -1), ("model", 1), ("absent", 1)])
def test_mine(assay, name, axis):
    assay(f"{name}.onnx", dims={"batch": 1})
"""


def test_each_parametrized_test_has_its_own_name_even_if_it_fails_early(tmp_path, model):
    assert [(r.case, r.config, r.outcome) for r in records_of(tmp_path, PARAMETRIZED)] == [
        ("test_models/test_mine-model--1", ORT, "passed"),
        ("test_models/test_mine-model-1", ORT, "passed"),
        ("test_models/test_mine-absent-1", ORT, "error"),
    ]


def test_no_path_means_the_bundled_suites_whatever_the_folder_holds(tmp_path, monkeypatch):
    (tmp_path / "suites").mkdir()
    monkeypatch.chdir(tmp_path)
    searched = []
    monkeypatch.setattr(
        "mlassay.api.find_cases", lambda paths, *_, **__: searched.extend(paths) or []
    )
    with pytest.raises(mlassay.UnfitError, match="no case found"):
        mlassay.run()
    assert searched == [CHECKOUT / "suites"]


WATCHES_THE_TIMER = """
import signal
from mlassay.pipeline.target import Target

def is_armed():
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0

def test_mine(assay, monkeypatch):
    real, armed = Target.test, []
    monkeypatch.setattr(Target, "test", lambda *given: armed.append(is_armed()) or real(*given))
    assay("model.onnx", dims={"batch": 1})
    assert (armed, is_armed()) == ([False], True)
"""


def test_pytest_timeout_leaves_a_hang_within_the_fixture_to_the_pipeline(tmp_path, model):
    (tmp_path / "test_models.py").write_text(WATCHES_THE_TIMER)
    done = run_pytest(tmp_path, "-p", "mlassay.plugin", "--timeout=600", "--config-files", ORT)
    assert done.code == 0, done.output
