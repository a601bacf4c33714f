"""The one tracking issue, which is open for as long as the nightly run is red."""

from mlassay.report.ci.files import Verdict
from mlassay.report.ci.posts import body_of, find_own
from mlassay.system.github import Repository
from mlassay.system.machine import this_runner

_MARKER = "<!-- mlassay issue -->"
_TITLE = "The nightly run has a regression or a failure"


def track_issue(repository: Repository, verdict: Verdict, author: str) -> str:
    """Return what was done."""
    url = this_runner().job_url
    source = f"From [the latest run]({url})." if url else "From the latest run."
    body = body_of(_MARKER, f"{source} Each run replaces this text.", verdict)
    issues = (issue for issue in repository.each("issues") if "pull_request" not in issue)
    if not (own := find_own(issues, _MARKER, author)):
        if not verdict.red:
            return "nothing is red, and no issue is open"
        return f"opened {repository.create('issues', title=_TITLE, body=body)['html_url']}"
    closing = {} if verdict.red else {"state": "closed", "state_reason": "completed"}
    repository.update(f"issues/{own['number']}", body=body, **closing)
    return f"{'closed' if closing else 'updated'} {own['html_url']}"
