"""No test that the walk passes may be left out without a record."""

import json

import pytest

from mlassay.cases.walk import cases_at
from mlassay.config.entry_points import CASE_FORMATS, registered
from support import write_case


def write_case_json(folder):
    document = {"file_format": "mlassay_case_v1", "modules": ["model.mlir"]}
    (folder / "case.json").write_text(json.dumps(document))
    return folder


def test_a_flag_file_beside_a_case_json_is_counted_as_skipped(tmp_path):
    own, hidden = cases_at(write_case_json(write_case(tmp_path / "case")))
    assert (own.file.name, own.skip, own.problem) == ("case.json", None, None)
    assert hidden.file.name == "run_module_io_flags.txt"
    assert "the case.json beside it takes its place" in hidden.skip


@pytest.mark.parametrize("slip", ['"ouputs": []}', '"outputs": ['])
def test_a_malformed_case_json_keeps_the_marks_that_select_it(tmp_path, slip):
    text = '{"marks": ["nightly", "gpu"], "inputs": [{"dtype": "f32"}], '
    (tmp_path / "case.json").write_text(text + slip)
    (case,) = cases_at(tmp_path)
    assert case.problem
    assert case.marks == ("nightly", "gpu")


def test_a_format_that_raises_is_an_error_beside_the_other_formats_cases(tmp_path, monkeypatch):
    monkeypatch.setitem(registered(CASE_FORMATS), "odd", lambda *_: {}["key"])
    good, failed = cases_at(write_case(tmp_path / "case"))
    assert (good.problem, failed.variant) == (None, "odd")
    assert f"'odd' failed on {good.folder}: KeyError('key'), at {__file__}" in failed.problem
