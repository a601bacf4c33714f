"""However a test of the `assay` fixture ends, pytest, the records and the summary agree."""

import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from mlassay.xfails.updates import plan_update
from onnx_samples import BIAS, save_linear
from support import run_pytest, write_case

pytestmark = pytest.mark.slow

HEAD = """
import numpy as np
import pytest

def right(assay):
    assay("model.onnx")

def wrong(assay):
    assay("model.onnx", expected=[np.load("wrong.npy")], trust="expected")
"""
ENDINGS = """
@pytest.fixture
def bad_setup():
    raise RuntimeError("no data")

@pytest.fixture
def bad_teardown():
    yield
    raise RuntimeError("left over")

def test_after(assay):
    right(assay)
    assert 1 == 2

def test_setup(assay, bad_setup): ...
def test_teardown(assay, bad_teardown): right(assay)
def test_uncalled(assay): ...

@pytest.mark.skip(reason="too slow")
def test_skip_mark(assay): ...

def test_skip_later(assay):
    right(assay)
    pytest.skip("no more")

@pytest.mark.xfail(reason="known")
def test_xfail(assay): wrong(assay)

@pytest.mark.xfail(run=False)
def test_xfail_not_run(assay): ...

@pytest.mark.xfail
def test_xfail_error(assay): assay("absent.onnx")

@pytest.mark.xfail(strict=True)
def test_xfail_strict(assay): right(assay)

def test_caught(assay):
    with pytest.raises(pytest.fail.Exception):
        wrong(assay)

TRIES = [right, wrong]

@pytest.mark.flaky(retries=1)
def test_retried(assay): TRIES.pop()(assay)
"""
ALIKE = """
def test_twice(assay):
    right(assay)
    right(assay)

def test_twice_2(assay): right(assay)

@pytest.mark.parametrize("sign", ["<", ">"])
def test_sign(assay, sign): (wrong if sign == "<" else right)(assay)
"""


@pytest.fixture
def run(tmp_path):
    save_linear(tmp_path / "model.onnx", rows=2)
    np.save(tmp_path / "wrong.npy", np.full((2, len(BIAS)), 7, np.float32))
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["mlassay.plugin"]\n')

    def run(*arguments, **lists):
        config = {"config_name": "ort", "onnxruntime": {"providers": ["CPUExecutionProvider"]}}
        (tmp_path / "c.json").write_text(json.dumps(config | lists))
        files = ("--results-file=results.json", "--config-files=c.json")
        return run_pytest(tmp_path, "--import-mode=importlib", *files, *arguments)

    return run


def test_every_ending_has_one_verdict(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_m.py").write_text(HEAD + ENDINGS)
    done = run("--junit-xml=junit.xml")
    records = {name.removeprefix("test_m/test_"): r for name, r in done.records.items()}
    assert len(records) == len(done.results.records)
    assert {name: record.outcome for name, record in records.items()} == {
        **dict.fromkeys(["after", "setup", "teardown", "xfail_error", "xfail_strict"], "error"),
        **dict.fromkeys(["uncalled", "skip_mark", "skip_later"], "skipped"),
        **dict.fromkeys(["xfail", "xfail_not_run"], "expected failure"),
        "caught": "failed",
        "retried": "flaky",
    }, done.output
    red_in_pytest = {
        test.get("name").removeprefix("test_").removesuffix("[ort]")
        for test in ET.parse(tmp_path / "junit.xml").iter("testcase")
        if {part.tag for part in test} & {"failure", "error"}
    }
    assert red_in_pytest == {name for name, r in records.items() if not r.outcome.green}
    assert records["teardown"].failure.cause.endswith("its teardown: RuntimeError: left over")
    assert records["skip_mark"].reason == "too slow"
    assert records["xfail"].reason == "marked xfail: known"
    assert done.results.incomplete is None
    assert not plan_update([records["xfail"]]).edits


def test_tests_of_one_name_are_listed_and_sharded_apart(run, tmp_path, command):
    for folder in ("text", "vision"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test_m.py").write_text(HEAD + ALIKE)
    write_case(tmp_path / "cases/beside")
    entries = ["test_m/test_sign/1", "test_m/test_gone"]
    for shard in (1, 2):
        done = run(
            f"--shard={shard}/2",
            "--ignore=model.onnx",  # With no Python test beside it, it would be a case.
            expected_run_failures=entries,
            skip_run_tests=["text/*/test_twice"],
        )
        assert done.code == 0, done.output
        assert done.results.warnings[0].endswith("1 stale entry names no case: test_m/test_gone")
        done.results_file.rename(tmp_path / f"{shard}.json")
    merged = command("summary", "1.json", "2.json", "--results-file=results.json")
    assert merged.code == 0, merged.out
    assert len(done.records) == 11
    assert done.records["text/test_m/test_twice"].extent == "compiled"
    assert done.records["vision/test_m/test_twice"].extent == "verified"
