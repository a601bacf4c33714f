"""Every case under every config ends as a record, and skips alone are not green."""

import os

import pytest

from backends.onnx_support import X, edit_case, relu_case
from mlassay.cases.walk import find_cases
from mlassay.records import read_results
from mlassay.storage.cache import Cache
from support import RIGHT, WRONG, write_case, write_config

RUN = ("run", "suite", "--config-files", "c.json")


def test_nothing_in_a_tree_is_left_out_in_silence(mlassay, tmp_path):
    suite = tmp_path / "suite"
    for name in ("old", "dist", "build/a", os.fsdecode(b"caf\xe9")):
        write_case(suite / name, WRONG)
    write_case(suite / "both", RIGHT).joinpath("test_data_flags.txt").write_text(WRONG)
    write_case(suite / "misnamed").joinpath("run_module_io_flags.txt").unlink()
    write_case(suite / "empty", source="")
    (suite / "moved").symlink_to("nowhere")
    (suite / "suite.json").write_text('{"file_format": "mlassay_suite_v1"}')
    write_config(tmp_path / "c.json", expected_compile_failures=["empty"])
    done = mlassay(*RUN, "--ignore", "suite/old")
    assert done.outcomes == {
        "suite/dist": "failed",
        "suite/build/a": "failed",
        "suite/caf\\xe9": "error",
        "suite/both/run_module_io_flags": "passed",
        "suite/both/test_data_flags": "failed",
        "suite/misnamed": "skipped",
        "suite/empty": "error",
        "suite/moved": "skipped",
    }
    assert "Traceback" not in done.output


def test_a_folder_that_may_not_be_read_is_an_error(tmp_path, monkeypatch):
    write_case(tmp_path / "suite/closed")
    # Root may read anything, so permissions cannot show this.
    monkeypatch.setattr(os, "access", lambda path, _mode: path.name != "closed")
    (case,) = find_cases([tmp_path / "suite"], Cache(tmp_path / "cache"))
    assert case.problem.endswith("closed: permission denied")


@pytest.mark.slow
def test_a_config_that_can_test_nothing_is_named_and_alone_is_not_green(mlassay, tmp_path):
    write_case(tmp_path / "suite/a")
    write_config(tmp_path / "c.json")
    done = mlassay(*RUN, "onnxruntime_cpu_default", "--summary-file=s.md")
    assert (done.code, [record.reason for record in done.results.records]) == (
        0,
        ["", "the case has no form that onnxruntime reads"],
    )
    heading = (tmp_path / "s.md").read_text().splitlines()[0]
    assert heading.startswith("## ⚠️")
    assert heading.endswith("nothing was tested under onnxruntime_cpu_default")
    assert mlassay(*RUN, "onnxruntime_cpu_default", "-k", "onnxruntime").code == 1
    assert not read_results(tmp_path / "results.json").green


def test_skips_that_the_config_asks_for_are_green(mlassay, tmp_path):
    write_case(tmp_path / "suite/a")
    reason = "The log said:\n  ::error::forged ##[error]too"
    write_config(tmp_path / "c.json", skip_compile_tests=[{"case": "a", "reason": reason}])
    done = mlassay(*RUN, env={"GITHUB_ACTIONS": "true"})
    assert (done.code, done.results.green) == (0, True)
    assert "\n  :\\:error::forged ##\\[error]too" in done.output


@pytest.mark.parametrize("wrong", ["--no-such-option", "--durations-file=absent.json"])
def test_a_refused_run_leaves_no_earlier_results(mlassay, tmp_path, wrong):
    (tmp_path / "results.json").write_text("Of an earlier run.")
    done = mlassay("run", ".", wrong)
    assert (done.code, done.results.green) == (4, False)


@pytest.mark.slow
@pytest.mark.parametrize("mark", ["xfail", "skip", "skipif", "flaky"])
def test_a_cases_mark_cannot_hide_its_failure(mlassay, tmp_path, mark):
    case = relu_case(tmp_path / "case")
    edit_case(case, lambda document: document.update(marks=[mark]))
    (case.folder / "y.bin").write_bytes((X + 1).tobytes())
    done = mlassay("run", "case", "--config-files", "onnxruntime_cpu_default")
    assert (done.code, done.record.outcome) == (1, "failed")
    assert f"the mark '{mark}' has no effect" in done.output
    assert "retried" not in done.output
