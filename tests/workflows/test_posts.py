"""`mlassay github comment` and `issue`, against the stand-in for the API."""

import json

import pytest

from mlassay.ci.jobs import VERDICT_FILE, WorkflowVerdict
from mlassay.records import write_stored
from workflows.stand_ins.api import FORK_ID, run_event

GREEN, RED = "## ✅ Fine", "## ❌ Broken"


def write_verdict(text):
    verdict = WorkflowVerdict(
        file_format="mlassay_ci_verdict_v1", red=text.startswith(RED), markdown=text
    )
    write_stored(VERDICT_FILE, verdict)


@pytest.fixture
def comment(github, api, tmp_path, monkeypatch):
    api.add_pull("abc")
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))

    def run(text, sha="abc", **event):
        (tmp_path / "event.json").write_text(json.dumps(run_event(sha, **event)))
        write_verdict(text) if text else VERDICT_FILE.unlink()
        return github("comment")

    return run


def test_the_comment_is_found_behind_many_others_and_a_copy_of_it(comment, api):
    comment(RED)
    own = api.comments.pop()
    others = [api.add(api.comments, "dev", on=own["on"], body=own["body"]) for _ in range(120)]
    api.comments.append(own)
    assert comment(GREEN) == (0, f"updated {own['html_url']}\n")
    assert [post["body"].endswith(GREEN) for post in api.comments] == [False] * len(others) + [True]


def test_a_run_that_died_replaces_a_green_comment(comment, api):
    comment(GREEN)
    comment(GREEN, number=2, conclusion="cancelled")
    assert api.comments[0]["body"].endswith("## ❌ The run did not succeed: cancelled")
    comment(None, number=3)
    assert "## ❌ The run left no summary" in api.comments[0]["body"]


def test_only_the_pull_request_that_was_tested_gets_a_comment(comment, api):
    api.add_pull("abc", FORK_ID)
    api.add_pull("abc", ref="another")
    assert comment(GREEN, "older") == (0, "no open pull request is at older\n")
    comment(GREEN)
    assert [post["on"] for post in api.comments] == [api.pulls[0]["number"]]


def test_an_earlier_run_that_ends_later_leaves_the_comment(comment, api):
    comment(RED, number=8, event="push", conclusion="failure")
    assert "from a later run" in comment(GREEN, number=7)[1]
    assert api.comments[0]["body"].endswith(RED)


def test_a_comment_fits_and_notifies_nobody(comment, api):
    comment(f"{RED}\n{'x' * 70_000}")
    assert f"{RED}\n\nThe rest is too long" in api.comments[0]["body"]
    comment(f"{RED}\nfunc \\@main, #1\n````text\n```\n--input=@x.npy\n````\n@last")
    shown = api.comments[0]["body"].replace("\N{ZERO WIDTH SPACE}", "^")
    assert shown.endswith("func \\@^main, #^1\n````text\n```\n--input=@x.npy\n````\n@^last")


def test_a_failed_read_is_retried_and_a_failed_post_is_not(comment, api):
    api.faults = {"GET": [502], "POST": [502]}
    code, printed = comment(GREEN)
    assert (code, api.comments) == (4, [])
    assert "POST" in printed
    assert "gave 502" in printed


def test_an_unfit_token_is_named(comment, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "read")
    assert "check the token's permissions" in comment(GREEN)[1]
    monkeypatch.delenv("GITHUB_TOKEN")
    assert comment(GREEN) == (4, "mlassay: set GITHUB_TOKEN to reach GitHub\n")


def test_one_issue_is_open_for_as_long_as_nights_are_red_or_lost(github, api):
    def night(text):
        write_verdict(text) if text else VERDICT_FILE.unlink()
        assert github("issue")[0] == 0
        return [issue["state"] for issue in api.issues]

    assert night(GREEN) == []
    assert night(RED) == ["open"]
    assert night(None) == ["open"]
    assert "The run left no summary" in api.issues[0]["body"]
    assert night(GREEN) == ["closed"]
    assert night(RED) == ["closed", "open"]


def test_the_rate_limit_is_waited_out_even_for_a_post(comment, api, monkeypatch):
    monkeypatch.setattr("mlassay.ci.posts.time.sleep", (waits := []).append)
    api.faults = {"GET": [429], "POST": [403, 429]}
    api.fault_headers = {"retry-after": "7"}
    assert (comment(GREEN)[0], len(api.comments), waits) == (0, 1, [7, 7, 7])
    api.faults = {"GET": [403]}
    api.fault_headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "9999999999"}
    code, printed = comment(GREEN)
    assert (code, "limits the rate" in printed, len(waits)) == (4, True, 3)
