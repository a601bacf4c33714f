"""The workflows, executed from their files by `act`. Run these with .ci/check_workflows."""

import compileall
import json
import re
import shutil

import pytest

from mlassay.ci.history_branch import append_to_branch
from mlassay.cli.main import main
from mlassay.history.series import load_history
from mlassay.history.store import entries_of
from mlassay.records import read_results
from perf_samples import benchmark, run_of, stepped
from support import CHECKOUT, write_faulty_tools
from workflows.stand_ins.api import FORK_ID
from workflows.stand_ins.hub import MI250, PINNED, Hub
from workflows.stand_ins.project import Clone, git

HOSTED_ON_PULL = {"tests", "cpu-models", "cpu-ops", "gfx90a-compile", "summary"}
HOSTED_AT_NIGHT = {
    *("cpu-suites", "cpu-migraphx", "cpu-benchmark", "gfx90a-compile", "history", "summary")
}
LAYER_CHECKS = ("compile-layers", "layer-kernels")


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    copy = shutil.copytree(CHECKOUT / "src", tmp_path_factory.mktemp("package") / "src")
    compileall.compile_dir(copy, quiet=1)
    return copy


@pytest.fixture
def hub(tmp_path, api, package):
    return Hub(tmp_path, api, package)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_pull_request_from_a_fork_goes_from_red_to_approved_and_green(hub):
    project, api = hub.project, hub.api
    project.write_config("iree_cpu_default", expected_run_failures=["tiny/unet", "onnx_ops/unet"])
    project.write_baselines(dispatches=0)
    project.write_plan(without=LAYER_CHECKS)
    pull = api.add_pull(sha := project.push("change"), FORK_ID)

    # GitHub gives a fork's run no variables, but its code must not depend on that.
    run = hub.start_for_pull(pull, MI250)
    assert run.endings.keys() == HOSTED_ON_PULL
    assert run.jobs_with("success") == {"tests"}
    assert run.summaries.keys() == {"summary"}
    calls = hub.calls.read_text()
    assert calls.index("--torch-backend cpu") < calls.index("make migraphx") < calls.index("test")
    assert hub.comment_on(run, sha, FORK_ID).conclusion == "success"
    (comment,) = api.comments
    assert comment["on"] == pull["number"]
    for text in (comment["body"], run.summaries["summary"]):
        assert "## ❌ Failed: CPU - Models, CPU - Ops, gfx90a - Compile\n" in text
        assert "| CPU - Ops | ops | ❌ 1 unexpected pass, 3 passed (3 verified) |" in text
        assert "| dispatches-and-size | ❌ 6 benchmarks: 6 regressed |" in text
        assert "| MI250 - Models |  | ⏭️ Not run" in text

    # Two jobs each disproved one entry of the same file.
    assert files_in(run.artifacts / "proposed-lists") == {"configs/iree_cpu_default.json"}
    shutil.copytree(run.artifacts / "proposed-lists", project.folder, dirs_exist_ok=True)
    project.write_baselines(dispatches=1)
    project.write_plan()
    pull["head"]["sha"] = sha = project.push("approved/1")
    run = hub.start("pull-request.yml", "push", {"ref": "refs/heads/approved/1"}, MI250)
    on_mi250 = {"mi250-models", "mi250-migraphx", "mi250-compare"}
    assert run.jobs_with("success") == HOSTED_ON_PULL | on_mi250
    assert not (run.artifacts / "proposed-lists").exists()
    hub.comment_on(run, sha, branch="approved/1")
    assert api.comments == [comment]
    assert f"For {sha}," in comment["body"]
    assert "## ✅ 13 checks passed" in comment["body"]
    assert "| MI250 - Models | bundle | ✅ 6 passed (6 verified) |" in comment["body"]
    assert "| MI250 - MIGraphX | model-list | ✅ 1 passed (1 verified) |" in comment["body"]
    assert "| tuned-against-base | ✅ Unchanged: 2 identical binary |" in comment["body"]


def test_a_night_grows_the_history_and_tracks_a_regression_until_it_is_accepted(hub, tmp_path):
    remote, api = hub.project.remote, hub.api
    nights = [run_of(benchmark("old", [ms]), night=n) for n, ms in enumerate(stepped())]
    entries = [entry for night in nights for entry in entries_of(night)]
    append_to_branch(entries, str(remote), "history", tmp_path / "seeded")
    hub.project.write_plan(without=["dispatches-and-size", *LAYER_CHECKS])
    hub.project.push("main")

    run = hub.start("nightly.yml", "schedule", variables=MI250 | {"DASHBOARD_ON_PAGES": "true"})
    assert run.endings.keys() == HOSTED_AT_NIGHT | {"mi250-suites", "mi250-benchmark", "dashboard"}
    assert run.jobs_with("failure") == {"history", "summary"}
    assert hub.calls.read_text().count("pip install --upgrade --pre iree-base-compiler") == 8
    git(tmp_path, "clone", "--branch", "history", remote, clone := tmp_path / "history")
    assert git(clone, "rev-list", "--count", "HEAD") == "2\n"
    history = load_history(clone)
    timed = {key.benchmark for key in history.series}
    assert {"old", "sdxl/tiny/unet", "sdxl/full/unet", "models.csv/row"} < timed
    assert "models/unet" in {key.benchmark for key in history.timelines}
    assert "1 open regression" in (run.artifacts / "deployed/index.html").read_text()
    (issue,) = api.issues
    assert "## ❌ Failed: History\n" in issue["body"]
    assert "| CPU - Suites | all-cpu | ✅ 16 passed (16 verified) |" in issue["body"]
    assert "| all-onnxruntime | ✅ 20 passed (20 verified) |" in issue["body"]
    assert "| 2026-03-31 | +10." in issue["body"]

    # The next night has no MI250.
    assert main(["history", "accept", "--history", str(clone), "old", "--reason", "Exact"]) == 0
    git(clone, "add", "--all")
    git(clone, "commit", "--message", "Accept")
    git(clone, "push")
    run = hub.start("nightly.yml", "schedule")
    assert run.endings == dict.fromkeys(HOSTED_AT_NIGHT, "success")
    assert (api.issues, issue["state"]) == ([issue], "closed")
    assert "## ⚪ Nothing failed" in issue["body"]


def test_bring_up_goes_on_past_a_broken_back_end_and_proposes_lists_and_baselines(hub):
    project = hub.project
    project.write_case("onnx_ops/unet", expected=(1, 2, 3, 5))
    project.write_config("onnxruntime_gfx90a_default", iree_run_module_flags=["--device=absent"])
    project.push("main")
    run = hub.start("bring-up.yml", "workflow_dispatch", {"inputs": {"runner": '["new"]'}})
    summary = run.summaries["summary"]

    assert "onnxruntime_gfx90a_default  yes      no" in run.log
    assert "| smoke-iree | ✅ 2 passed (2 verified) |" in summary
    assert "| smoke-onnxruntime | ❌ no tests ran" in summary
    # The summary's machine has the checkout at another path than the runner had.
    lists = run.artifacts / "proposed-lists"
    assert len(files_in(lists)) == 7
    tuned = json.loads((lists / "configs/iree_gfx90a_tuned.json").read_text())
    assert tuned["expected_run_failures"] == ["onnx_ops/unet"]
    (baseline,) = (run.artifacts / "proposed-baselines/iree_gfx90a_tuned").iterdir()
    assert json.loads(baseline.read_text())["cases"]["sdxl/full/unet"]["process_medians_ms"]
    (baseline,) = (run.artifacts / "proposed-baselines/migraphx_gfx90a_default").iterdir()
    cases = json.loads(baseline.read_text())["cases"]
    assert {"sdxl/full/unet", "models.csv/row"} < cases.keys()


def test_the_action_tests_the_build_that_it_is_given(hub, tmp_path):
    build = write_faulty_tools(tmp_path / "a build", compiler="echo 'error: new' >&2; exit 1")
    (tmp_path / "new.whl").touch()
    given = {"python": "tools/python", "wheels": str(tmp_path), "iree-bin-dir": str(build)}
    given |= {"config-files": "iree_gfx90a_tuned", "arguments": "suites/sdxl -k 'not unet'"}
    given |= {
        "base-wheels": str(tmp_path),
        "gate-arguments": "'suites/sdxl/tiny/unet' --skip-all-runs",
    }
    steps = [
        {"uses": PINNED["checkout"]},
        {"id": "suite", "uses": "./.github/actions/suite", "with": given},
        {"if": "always()", "run": f'cp "${{{{ steps.suite.outputs.results-file }}}}" {tmp_path}'},
    ]
    workflow = {"on": "push", "jobs": {"own": {"runs-on": "ubuntu-24.04", "steps": steps}}}
    hub.project.write(".github/workflows/own.yml", json.dumps(workflow))
    run = hub.start("own.yml", "push")

    assert run.endings == {"own": "failure"}
    assert f"--force-reinstall --no-deps {tmp_path}/new.whl" in hub.calls.read_text()
    (record,) = read_results(tmp_path / "results.json").records
    assert (record.case, record.config) == ("sdxl/tiny/vae_decoder", "iree_gfx90a_tuned")
    assert "new" in record.failure.cause
    assert "## ❌ 1 failed" in run.summaries["own"]
    assert "## ❌ Failure: 1 failed" in run.summaries["own"]
    assert "sdxl/tiny/unet [iree_gfx90a_tuned]: compiled only" in run.log  # By the base.


def test_the_caller_in_the_docs_gets_the_gate_and_the_comment(hub):
    blocks = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/ci.md").read_text(), re.DOTALL)
    (caller,) = (text for text in blocks if "gate.yml@" in text)
    (commenter,) = (text for text in blocks if "comment.yml@" in text)
    assert len(caller.splitlines()) <= 20

    compiler = hub.running = Clone(hub.folder / "compiler")
    compiler.write(".github/workflows/mlassay.yml", caller)
    compiler.write(".github/workflows/comment.yml", commenter)
    compiler.write("build_wheels.sh", '#!/bin/sh\ncp -R tools "$1"\n').chmod(0o755)
    # The change is a true regression in size: the real compiler no longer strips its kernels.
    stripping = 'set -- "$@" --iree-llvmcpu-debug-symbols=false'
    tools = write_faulty_tools(compiler.folder / "tools", compiler=stripping)
    compiler.main = compiler.push("main")
    shutil.rmtree(tools)
    write_faulty_tools(tools)
    pull = hub.api.add_pull(sha := compiler.push("change"))

    run = hub.start_for_pull(pull, workflow="mlassay.yml")
    assert (run.conclusion, run.jobs_with("success")) == ("failure", {"wheels", "comment"})
    (comment,) = hub.api.comments
    assert f"For {sha}," in comment["body"]
    for text in (comment["body"], run.summaries["check"]):
        assert "| mlassay | gate | ❌ Regression: " in text
        assert "| mlassay | tests | ✅ 2 passed (2 verified) |" in text

    # The same run, had it been a fork's.
    hub.api.comments.clear()
    pull["head"]["repo"]["id"] = FORK_ID
    assert hub.comment_on(run, sha, FORK_ID).conclusion == "success"
    assert "| mlassay | gate | ❌ Regression: " in hub.api.comments[0]["body"]
