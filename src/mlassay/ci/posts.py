"""Posting a workflow's verdict: as the one comment on a pull request, or the one tracking issue.

A trusted workflow posts the comment after the untrusted one has ended. The issue is open for as
long as the nightly run is red.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlassay.ci.api import Repository
from mlassay.ci.files import WorkflowVerdict
from mlassay.ci.runner import job_url
from mlassay.errors import BadFileError
from mlassay.records import Stored, read_stored
from mlassay.report.verdicts import Status, Verdict
from mlassay.text import markdown as md

BODY_LIMIT = 65_536
"""GitHub refuses a comment or an issue with more characters."""
VERDICT_LIMIT = 60_000
"""In bytes. It leaves room for what `body_of` adds."""

_COMMENT_MARKER = "<!-- mlassay comment"
_ISSUE_MARKER = "<!-- mlassay issue -->"
_ISSUE_TITLE = "The nightly run has a regression or a failure"
_FENCE = re.compile(r"`{3,}")
# GitHub finds these after it has removed backslashes, and MLIR is full of @names.
_MENTION = re.compile(r"@(?=\w)|#(?=\d)")


def red_verdict(line: str) -> WorkflowVerdict:
    heading = Verdict(status=Status.RED, line=line).heading
    return WorkflowVerdict(file_format="mlassay_ci_verdict_v1", red=True, markdown=heading)


def read_verdict(path: Path) -> WorkflowVerdict:
    """A run without a verdict is red, and must say so in place of the last one's."""
    try:
        return read_stored(path, WorkflowVerdict)
    except BadFileError as error:
        verdict = red_verdict("The run left no summary")
        verdict.markdown += f"\n\n{md.text(str(error))}"
        return verdict


def body_of(marker: str, source: str, verdict: WorkflowVerdict) -> str:
    """`source` is a line of Markdown on where the verdict comes from."""
    start = f"{marker}\n{source}\n\n"
    text = "\n".join(_without_mentions(verdict.markdown.split("\n")))
    if len((start + text).encode()) > BODY_LIMIT:
        heading = text.partition("\n")[0][:1000]
        text = f"{heading}\n\nThe rest is too long to show here: see the run's summary."
    return start + text


def find_own(posts: Iterable[dict[str, Any]], marker: str, author: str) -> dict[str, Any] | None:
    """Anyone can paste the marker, so the author must match too."""
    for post in posts:
        by_us = (post.get("user") or {}).get("login") == author
        if by_us and (post.get("body") or "").startswith(marker):
            return post
    return None


def _without_mentions(lines: Iterable[str]) -> Iterator[str]:
    """Keep tools' text from notifying people. Code blocks notify nobody, and stay pasteable."""
    fence = ""
    for line in lines:
        yield line if fence else _MENTION.sub("\\g<0>\N{ZERO WIDTH SPACE}", line)
        if fence:
            fence = "" if line.startswith(fence) else fence
        elif opening := _FENCE.match(line):
            fence = opening[0]


class _Source(Stored):
    id: int


class Run(Stored):
    id: int
    event: str
    conclusion: str | None
    html_url: str
    head_sha: str
    head_branch: str | None
    head_repository: _Source | None


class RunEvent(Stored):
    """The payload of `workflow_run`. Unlike the artifacts, the run cannot have forged it."""

    workflow_run: Run


def post_comment(
    repository: Repository, run: Run, verdict: WorkflowVerdict, author: str
) -> Iterator[str]:
    """Yield what was done."""
    if run.conclusion != "success" and not verdict.red:
        verdict = red_verdict(md.text(f"The run did not succeed: {run.conclusion}"))
    marker = f"{_COMMENT_MARKER} {run.head_sha} {run.id} -->"
    body = body_of(marker, f"For {run.head_sha}, from [this run]({run.html_url}).", verdict)
    # The payload lists no pull request for a fork, and an artifact could name anybody's.
    numbers = [pull["number"] for pull in repository.each("pulls") if _was_tested(pull, run)]
    if not numbers:
        yield f"no open pull request is at {run.head_sha}"
    for number in numbers:
        comments = f"issues/{number}/comments"
        if not (own := find_own(repository.each(comments), _COMMENT_MARKER, author)):
            yield f"wrote {repository.create(comments, body=body)['html_url']}"
        elif _is_newer(own["body"], run):
            yield f"kept {own['html_url']}, which is from a later run"
        else:
            repository.update(f"issues/comments/{own['id']}", body=body)
            yield f"updated {own['html_url']}"


def _was_tested(pull: dict[str, Any], run: Run) -> bool:
    head = pull["head"]
    if head["sha"] != run.head_sha:
        return False
    if run.event == "push":  # Someone with write access approved the commit.
        return True
    source = (head["repo"] or {}).get("id"), head["ref"]
    return run.head_repository is not None and source == (run.head_repository.id, run.head_branch)


def _is_newer(body: str, run: Run) -> bool:
    """A fork's own run may end after the approved one, which has the GPU's results too."""
    found = re.match(rf"{_COMMENT_MARKER} (\w+) (\d+) -->", body)
    return found is not None and found[1] == run.head_sha and int(found[2]) > run.id


def track_issue(repository: Repository, verdict: WorkflowVerdict, author: str) -> str:
    """Return what was done."""
    url = job_url()
    source = f"From [the latest run]({url})." if url else "From the latest run."
    body = body_of(_ISSUE_MARKER, f"{source} Each run replaces this text.", verdict)
    issues = (issue for issue in repository.each("issues") if "pull_request" not in issue)
    if not (own := find_own(issues, _ISSUE_MARKER, author)):
        if not verdict.red:
            return "nothing is red, and no issue is open"
        return f"opened {repository.create('issues', title=_ISSUE_TITLE, body=body)['html_url']}"
    closing = {} if verdict.red else {"state": "closed", "state_reason": "completed"}
    repository.update(f"issues/{own['number']}", body=body, **closing)
    return f"{'closed' if closing else 'updated'} {own['html_url']}"
