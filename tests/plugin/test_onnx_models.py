"""A tree in the form of iree-test-suites' `onnx_models`, whose models come from a loopback hub."""

import os
import subprocess

import pytest
from onnx import TensorProto, helper

from mlassay.records import read_results
from mlassay.xfails.updates import plan_update
from support import mlassay_command, write_config

TESTS = """\
import pytest

from ..utils import *

MODELS = ["a/right.onnx", "a/mended.onnx", "a/refused.onnx", "a/moved.onnx", "unlisted.onnx"]


@pytest.mark.size_large
@pytest.mark.parametrize("model", MODELS)
def test_models(compare_between_iree_and_onnxruntime, model):
    compare_between_iree_and_onnxruntime(model_url=BASE + model, artifacts_subdir=BASE)


def test_address(compare_between_iree_and_onnxruntime):
    compare_between_iree_and_onnxruntime(model_url="{url}")
"""
# In every Python process of the run: note each address, and refuse any but the server's.
GUARD = """\
import sys

def guard(event, arguments):
    if event == "socket.getaddrinfo":
        address = arguments[:2]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        address = arguments[1][:2]
    else:
        return
    with open({log!r}, "a") as log:
        print(*address, file=log)
    if address != ("127.0.0.1", {port}):
        raise OSError(f"{{address}} is not the test's server")

sys.addaudithook(guard)
"""


def model(operator, shape, opset=17):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, shape)
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"])], "model", [x], [y])
    opsets = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version).SerializeToString()


@pytest.mark.slow
def test_the_suite_runs_as_it_is_and_is_held_to_its_outcomes(tmp_path, server, monkeypatch):
    zoo = "onnxmodelzoo/legacy_models/resolve/main/vision/a/"
    right, refused = model("Sqrt", ["N", 64]), model("Swish", [1, 64], opset=24)
    server.files = {f"{zoo}{name}.onnx": right for name in ("right", "mended")}
    server.files |= {f"{zoo}{name}.onnx": refused for name in ("refused", "moved")}
    files = {
        "suite/__init__.py": "",
        "suite/conftest.py": "raise SystemExit",
        "suite/utils.py": "BASE = 'vision/'",
        "suite/tests/__init__.py": "",
        "suite/tests/other_test.py": "raise SystemExit",
        "suite/tests/zoo_test.py": TESTS.format(url=server.url("absent.onnx")),
        "guard/sitecustomize.py": GUARD.format(
            log=str(tmp_path / "addresses"), port=server.server_port
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    outcomes = {
        "test_models[a/right.onnx]": "pass",
        "test_models[a/mended.onnx]": "fail-run",
        "test_models[a/refused.onnx]": "fail-compile",
        "test_models[a/moved.onnx]": "fail-run",
        "test_address": "fail-import",
    }
    outcomes = {f"tests/zoo_test.py::{test}": outcome for test, outcome in outcomes.items()}
    config = write_config(tmp_path / "cpu.json", tests_and_expected_outcomes=outcomes)

    # Not a fork, whose hub client has already read its address. A proxy would pass requests on.
    environment = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
    environment = {k: v for k, v in environment.items() if not k.startswith("HF_")} | {
        "HF_ENDPOINT": server.url("")[:-1],
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": str(tmp_path / "guard"),
    }
    step = "run suite/ -rA --log-cli-level=info --timeout=120 --durations=0 --strict-markers"
    command = mlassay_command(
        *step.split(), f"--test-config-file={config}", "--results-file=r.json"
    )
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    addresses = set((tmp_path / "addresses").read_text().splitlines())
    assert addresses == {f"127.0.0.1 {server.server_port}"}
    assert done.returncode == 1, done.stdout + done.stderr
    records = read_results(tmp_path / "r.json").records
    by_model = {r.case.removeprefix("suite/tests/zoo_test/test_"): r for r in records}
    assert len(records) == len(by_model)
    assert {name: record.outcome.value for name, record in by_model.items()} == {
        "models-a-right.onnx": "passed",
        "models-a-mended.onnx": "unexpected pass",
        "models-a-refused.onnx": "expected failure",
        "models-a-moved.onnx": "failed",
        "models-unlisted.onnx": "skipped",
        "address": "error",  # A model that cannot be had is no compiler's failure.
    }, done.stdout
    assert by_model["models-a-right.onnx"].extent.value == "verified"
    assert "'fail-run' of 'tests/zoo_test.py::test_models[a/mended.onnx]'" in done.stdout
    assert not any("unlisted" in name for name, _ in server.requests)

    monkeypatch.chdir(tmp_path)
    update = plan_update(records)
    assert update.edits == []
    assert sum("edit tests_and_expected_outcomes" in line for line in update.left_alone) == 2


def test_with_no_config_nothing_is_downloaded(mlassay, tmp_path, server):
    test = "def test_one(compare_between_iree_and_onnxruntime):\n"
    call = f"    compare_between_iree_and_onnxruntime(model_url={server.url('one.onnx')!r})\n"
    (tmp_path / "one_test.py").write_text(test + call)
    done = mlassay("run", ".", "-rs")
    assert "give --test-config-file" in done.output
    assert server.requests == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tests_and_expected_outcomes": {"default": "fail"}}, "expected_outcomes.default"),
        ({"iree_compile_flags": ["--no-such-flag"]}, "--no-such-flag"),
    ],
)
def test_a_bad_config_is_refused_before_any_test(mlassay, tmp_path, keys, message):
    write_config(tmp_path / "cpu.json", **keys)
    done = mlassay("run", ".", env={"IREE_TEST_CONFIG_FILE": "cpu.json"})
    assert done.code == 4
    assert message in done.output
