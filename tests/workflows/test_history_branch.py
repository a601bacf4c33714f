"""`mlassay github history`, against a local remote."""

import base64

import pytest

from mlassay.ci import history_branch as branch
from mlassay.ci.jobs import Part
from mlassay.history.series import load_history
from mlassay.history.store import entries_of
from mlassay.records import write_stored
from perf_samples import benchmark, run_of
from workflows.stand_ins.project import bare_remote, git


@pytest.fixture
def remote(tmp_path):
    return bare_remote(tmp_path)


@pytest.fixture
def push(github, remote):
    write_stored(Part.of("job", "times").results, run_of(benchmark("ours", [1.0])))
    return lambda to="remote.git": github("history", "--history", "copy", "--remote", to)


def test_the_branch_is_made_once_and_a_second_attempt_adds_nothing(push, remote):
    assert push() == (0, "added 1 file to the branch history\n")
    assert push() == (0, "added 0 files to the branch history\n")
    assert git(remote, "rev-list", "--count", "--all") == "1\n"


def test_a_push_that_loses_a_race_keeps_both_writers_results(push, remote, tmp_path, monkeypatch):
    real_push = branch._push

    def after_another_writer(*arguments):
        monkeypatch.setattr(branch, "_push", real_push)
        theirs = entries_of(run_of(benchmark("theirs", [1.0])))
        branch.append_to_branch(theirs, str(remote), "history", tmp_path / "other")
        real_push(*arguments)

    monkeypatch.setattr(branch, "_push", after_another_writer)
    assert push()[0] == 0
    assert git(remote, "rev-list", "--count", "history") == "2\n"
    assert {key.benchmark for key in load_history(tmp_path / "copy").series} == {"ours", "theirs"}


def test_a_refused_push_ends_with_the_remotes_reason(push, remote, monkeypatch):
    monkeypatch.setattr(branch.random, "uniform", lambda *_: 0)
    (hook := remote / "hooks/pre-receive").write_text("#!/bin/sh\necho protected; exit 1\n")
    hook.chmod(0o755)
    code, printed = push()
    assert code == 4
    assert "git push failed: remote: protected" in printed


def test_a_damaged_file_is_red_and_costs_no_other_results(push, remote):
    (damaged := Part.of("job", "ops")).folder.mkdir(parents=True)
    damaged.results.write_text("{")
    code, printed = push()
    assert code == 1
    assert f"left out: {damaged.results}" in printed
    assert git(remote, "ls-tree", "-r", "history").count(".jsonl") == 1


def test_a_night_without_results_is_an_error(github):
    assert github("history", "--history", "copy")[0] == 4


def test_the_token_goes_to_its_own_server_only(push, api, server, monkeypatch):
    monkeypatch.setenv("GITHUB_SERVER_URL", server.url("").rstrip("/"))
    push(f"{api.url}/team/suite")
    monkeypatch.setenv("GITHUB_SERVER_URL", api.url)
    code, printed = push(f"{api.url}/team/suite")
    secret = base64.b64encode(b"x-access-token:issues,pull-requests").decode()
    assert api.authorizations == ["", f"Basic {secret}"]
    assert code == 4
    assert secret not in printed
