"""The one comment on a pull request, posted by a trusted workflow after the untrusted one."""

import re
from collections.abc import Iterator
from typing import Any

from mlassay.records import Stored
from mlassay.report import markdown as md
from mlassay.report.ci.files import Verdict
from mlassay.report.ci.posts import body_of, find_own, red_verdict
from mlassay.system.github import Repository

_MARKER = "<!-- mlassay comment"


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


def post_comment(repository: Repository, run: Run, verdict: Verdict, author: str) -> Iterator[str]:
    """Yield what was done."""
    if run.conclusion != "success" and not verdict.red:
        verdict = red_verdict(md.text(f"The run did not succeed: {run.conclusion}"))
    marker = f"{_MARKER} {run.head_sha} {run.id} -->"
    body = body_of(marker, f"For {run.head_sha}, from [this run]({run.html_url}).", verdict)
    # The payload lists no pull request for a fork, and an artifact could name anybody's.
    numbers = [pull["number"] for pull in repository.each("pulls") if _was_tested(pull, run)]
    if not numbers:
        yield f"no open pull request is at {run.head_sha}"
    for number in numbers:
        comments = f"issues/{number}/comments"
        if not (own := find_own(repository.each(comments), _MARKER, author)):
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
    found = re.match(rf"{_MARKER} (\w+) (\d+) -->", body)
    return found is not None and found[1] == run.head_sha and int(found[2]) > run.id
