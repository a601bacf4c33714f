"""Cases are real pytest items, both in the checkout and through `mlassay run`."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support import CHECKOUT, UNCOMPILABLE, WRONG, run_module, run_pytest, write_case, write_config

RUN = ("run", "suite", "--config-files", "c.json")


@pytest.fixture
def suite(tmp_path):
    write_case(tmp_path / "suite/good")
    write_case(tmp_path / "suite/deep/wrong", WRONG)
    write_case(tmp_path / "suite/known", "", UNCOMPILABLE)
    write_case(tmp_path / "suite/unwanted")
    lists = {"expected_compile_failures": ["known"], "skip_compile_tests": ["unw*"]}
    write_config(tmp_path / "c.json", environment={"AMD_LOG_LEVEL": "1"}, **lists)
    return tmp_path / "suite"


def plain_pytest(cwd, *arguments):
    """A real start, in which nothing of ours is imported yet."""
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
def test_workers_give_the_same_records_junit_and_summary(mlassay, suite, tmp_path):
    (summary := tmp_path / "step.md").write_text("An earlier step.\n")
    done = mlassay(*RUN, "-n2", "--junitxml=j.xml", env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert done.code == 1
    assert done.outcomes == {
        "good": "passed",
        "deep/wrong": "failed",
        "known": "expected failure",
        "unwanted": "skipped",
    }
    totals = ElementTree.parse(tmp_path / "j.xml").find("testsuite").attrib
    assert (totals["tests"], totals["failures"], totals["skipped"]) == ("4", "1", "2")
    text = summary.read_text()
    assert text.startswith("An earlier step.\n\n## ❌ 1 failed, 1 passed (1 verified)")
    assert '+    "deep/wrong"' in text

    record = done.records["good"]
    assert (record.extent, record.dispatch_count) == ("verified", 1)
    assert record.binary_bytes > 1000
    assert record.environment == {"AMD_LOG_LEVEL": "1"}
    assert "--iree-llvmcpu-target-cpu=generic" in record.compile_flags
    assert [step.stage for step in record.steps[:4]] == ["prepare", "compile", "run", "compare"]
    assert record.stack.compiler_version == record.stack.runtime_version
    assert len(record.stack.compiler_commit) == 40
    assert record.stack.driver == "local-sync"


@pytest.mark.slow
def test_selection_and_last_failed_write_nothing_into_the_suite(suite, tmp_path):
    (suite / "conftest.py").write_text("raise SystemExit('the old harness')")
    (suite / "test_old.py").write_text("raise SystemExit('the old harness')")
    (suite / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    before = sorted(suite.rglob("*"))

    def ran(*arguments):
        results = tmp_path / "r.json"
        command = ["mlassay", "run", *arguments, f"--results-file={results}"]
        run_module(suite, [*command, "--config-files", "../c.json"])
        return {
            record["test_id"]: record["case"]
            for record in json.loads(results.read_text())["records"]
        }

    assert set(ran(".", "-k", "good or wrong").values()) == {"good", "deep/wrong"}
    failed = ran(".", "--lf")
    assert failed == {"deep/wrong/run_module_io_flags.txt::test[cpu]": "deep/wrong"}
    assert ran(*failed) == failed
    assert sorted(suite.rglob("*")) == before


def test_a_failures_command_repeats_it_in_a_shell(mlassay, suite):
    done = mlassay(*RUN, "--ignore-xfails", "-k", "known or wrong")
    assert "[3]: got 4, expected 5" in done.output
    pasted = {
        name: subprocess.run(record.failure.command, shell=True, capture_output=True, text=True)
        for name, record in done.records.items()
    }
    assert "nowhere.op" in pasted["known"].stderr
    assert pasted["deep/wrong"].returncode == 0


def test_paths_outside_the_checkout_work_with_plain_pytest(suite, tmp_path):
    outside = run_pytest(
        CHECKOUT, "-pno:cacheprovider", suite, "--config-files", tmp_path / "c.json"
    )
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed" in outside.output
    config = write_config(tmp_path / "no_lists.json")
    bundled = run_pytest(CHECKOUT, "-pno:cacheprovider", "--config-files", config, "--co", "-q")
    assert "sdxl/tiny/unet_f16/case.json::seeded[cpu]" in bundled.output
    assert "tests/" not in bundled.output


@pytest.mark.slow
def test_another_projects_pytest_run_is_unchanged(suite, tmp_path):
    (tmp_path / "test_theirs.py").write_text("def test_it(): assert True")
    assert "collected 1 item" in plain_pytest(tmp_path).stdout
    assert "unrecognized arguments" in plain_pytest(tmp_path, "--skip-all-runs").stderr


def test_no_path_means_the_bundled_suites_less_full_and_on_request_ones(mlassay):
    default = mlassay("run", "--co", "-q").output
    assert "sdxl/tiny/pipeline" in default
    assert "sdxl/full" not in default
    assert "onnx_ops" not in default
    full = mlassay("run", "suites/sdxl", "--co", "-q", "-m", "full").output
    assert "sdxl/full/unet/case.json::real_weights[iree_cpu_default]" in full
    assert "sdxl/tiny" not in full


def test_an_empty_folder_collects_nothing(mlassay, tmp_path):
    done = mlassay("run", ".")
    assert (done.code, done.results.green) == (5, False)


def test_an_unfit_config_gives_one_message_under_xdist_and_a_red_summary(mlassay, suite, tmp_path):
    write_config(tmp_path / "c.json", iree_run_module_flags=["--device=local-sync", "--nope=1"])
    done = mlassay(*RUN, "-n2", "--summary-file=s.md")
    assert (done.code, done.output.count("flag 'nope' not recognized")) == (4, 1)
    assert (tmp_path / "s.md").read_text().startswith("## ❌ no tests ran")


@pytest.mark.slow
def test_an_entry_for_a_case_of_any_format_outside_the_run_is_not_stale(mlassay, suite, tmp_path):
    (tmp_path / "shapes").mkdir()
    (tmp_path / "shapes/layers.json").write_text(
        '{"file_format": "mlassay_layers_v1", "layers": [{"op": "layer_norm", "m": 2, "n": 8}]}'
    )
    names = ["shapes", "shapes/layer_norm_f16_m2_n8", "shapes/layer_norm_f16_m3_n8"]
    write_config(tmp_path / "c.json", skip_run_tests=names)
    (warning,) = mlassay("run", "suite/good", "--config-files", "c.json").results.warnings
    assert warning.endswith(f"1 stale entry names no case: {names[2]}")


@pytest.mark.slow
def test_stale_entries_are_those_that_the_whole_suite_lacks(mlassay, suite, tmp_path):
    write_config(tmp_path / "c.json", skip_run_tests=["wrong", "deep/wr*", "long_gone"])
    arguments = ("run", "suite/good", "--config-files", "c.json")
    (warning,) = mlassay(*arguments).results.warnings
    assert warning.endswith("1 stale entry names no case: long_gone")
    assert mlassay(*arguments, "--strict-checks").code == 4
