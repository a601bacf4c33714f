"""Posting a workflow's verdict through GitHub's REST API: as a comment, or as the tracking issue.

A trusted workflow posts a pull request's one comment after the untrusted one has ended. The issue
is open for as long as the nightly run is red.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from mlassay.ci.jobs import WorkflowVerdict
from mlassay.ci.runner import job_url
from mlassay.errors import BadFileError, UnfitError
from mlassay.records import Stored, read_stored
from mlassay.report.verdicts import Status, Verdict
from mlassay.storage.redaction import redact
from mlassay.text import markdown as md

_VARIABLES = ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GITHUB_TOKEN")
_PAGE_SIZE = 100
_TIMEOUT_SECONDS = 60
# Never POST: one that failed may still have made its comment, and a second would double it.
_RETRY = Retry(
    total=3,
    backoff_factor=0.5,
    status_forcelist=(500, 502, 503, 504),
    allowed_methods=("GET", "PATCH"),
    raise_on_status=False,
    respect_retry_after_header=False,
)
_RATE_LIMIT_WAITS = 3
_LONGEST_WAIT_SECONDS = 120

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


class Repository:
    """The API of the repository that the environment names, with the job's token."""

    def __init__(self) -> None:
        if absent := [name for name in _VARIABLES if not os.environ.get(name)]:
            raise UnfitError(f"set {', '.join(absent)} to reach GitHub")
        api, name, token = (os.environ[name] for name in _VARIABLES)
        self._url = f"{api.rstrip('/')}/repos/{name}"
        self._session = requests.Session()
        self._session.mount(self._url, HTTPAdapter(max_retries=_RETRY))
        self._session.headers["Accept"] = "application/vnd.github+json"
        self._authorization = f"Bearer {token.strip()}"

    def each(self, path: str) -> Iterator[dict[str, Any]]:
        """Yield a list's items, through all of its pages. Issues and pulls are the open ones."""
        for page in count(1):
            items = self._call("GET", path, params={"per_page": _PAGE_SIZE, "page": page})
            yield from items
            if len(items) < _PAGE_SIZE:
                return

    def create(self, path: str, **fields: str) -> Any:
        return self._call("POST", path, json=fields)

    def update(self, path: str, **fields: str) -> Any:
        return self._call("PATCH", path, json=fields)

    def _call(self, method: str, path: str, **content: Any) -> Any:
        url = f"{self._url}/{path}"
        try:
            # A request that met the rate limit did nothing, so even a POST may be repeated.
            for waits in count():
                reply = self._session.request(
                    method, url, auth=self._sign, timeout=_TIMEOUT_SECONDS, **content
                )
                if reply.ok:
                    return reply.json()
                if (wait := _rate_limit_wait(reply)) is None:
                    break
                if waits == _RATE_LIMIT_WAITS or wait > _LONGEST_WAIT_SECONDS:
                    raise UnfitError(
                        f"{method} {url}: GitHub limits the rate for {wait:.0f} s more"
                    )
                time.sleep(wait)
        except requests.RequestException as error:
            raise UnfitError(f"{method} {url} failed: {error}") from error
        hint = "; check the token's permissions" if reply.status_code in (401, 403, 404) else ""
        raise UnfitError(f"{method} {url} gave {reply.status_code}: {reply.text[:300]}{hint}")

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """As a plain header, the token would lose to an entry in the runner's .netrc."""
        request.headers["Authorization"] = self._authorization
        return request


def _rate_limit_wait(reply: requests.Response) -> float | None:
    """Return the seconds for which GitHub asks us to wait, if this is its rate limit's answer."""
    if reply.status_code not in (403, 429):
        return None
    if (after := reply.headers.get("retry-after", "")).isdecimal():
        return int(after)
    reset = reply.headers.get("x-ratelimit-reset", "")
    if reply.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - time.time(), 1)
    return 60 if reply.status_code == 429 or "rate limit" in reply.text else None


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
    text = "\n".join(_without_mentions(redact(verdict.markdown).split("\n")))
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


class _HeadRepository(Stored):
    id: int


class WorkflowRun(Stored):
    id: int
    event: str
    conclusion: str | None
    html_url: str
    head_sha: str
    head_branch: str | None
    head_repository: _HeadRepository | None


class RunEvent(Stored):
    """The payload of `workflow_run`. Unlike the artifacts, the run cannot have forged it."""

    workflow_run: WorkflowRun


class _Head(Stored):
    sha: str
    ref: str
    repo: _HeadRepository | None


class _Pull(Stored):
    head: _Head


class _PullEvent(Stored):
    pull_request: _Pull


def finished_run() -> WorkflowRun:
    return read_stored(_payload("workflow_run"), RunEvent).workflow_run


def own_run(conclusion: str) -> WorkflowRun:
    """Describe the pull request's run that this job belongs to, as if it had ended."""
    head = read_stored(_payload("pull_request"), _PullEvent).pull_request.head
    if not (url := job_url()):
        raise UnfitError("set GITHUB_SERVER_URL and GITHUB_RUN_ID to name this run")
    return WorkflowRun(
        id=int(os.environ["GITHUB_RUN_ID"]),
        event="pull_request",
        conclusion=conclusion,
        html_url=url,
        head_sha=head.sha,
        head_branch=head.ref,
        head_repository=head.repo,
    )


def _payload(event: str) -> Path:
    if not (path := os.environ.get("GITHUB_EVENT_PATH")):
        raise UnfitError(f"set GITHUB_EVENT_PATH to the payload of a {event} event")
    return Path(path)


def post_comment(
    repository: Repository, run: WorkflowRun, verdict: WorkflowVerdict, author: str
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


def _was_tested(pull: dict[str, Any], run: WorkflowRun) -> bool:
    head = pull["head"]
    if head["sha"] != run.head_sha:
        return False
    if run.event == "push":  # Someone with write access approved the commit.
        return True
    source = (head["repo"] or {}).get("id"), head["ref"]
    return run.head_repository is not None and source == (run.head_repository.id, run.head_branch)


def _is_newer(body: str, run: WorkflowRun) -> bool:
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
