"""A repository on GitHub: its project, its API, its runners and its runs."""

import shutil

from support import CHECKOUT

from .api import FORK_ID, OWN_ID, REPOSITORY
from .project import Project
from .runner import Run

MI250 = {"MI250_RUNNER": '["self-hosted", "mi250"]'}
_EVENT = {"repository": {"default_branch": "main"}}


class Hub:
    def __init__(self, folder, api):
        self.folder, self.api, self.project = folder, api, Project(folder)
        self.calls = folder / "calls.txt"
        self.runs, self.site = {}, None

    def clean_machine(self, name):
        """Return an empty workspace and a temporary folder. Only the package stays, for speed."""
        workspace, temp = self.folder / name / "a checkout", self.folder / name / "temp"
        if not workspace.exists():
            # A copy, since mlassay finds bundled configs and suites beside its source.
            shutil.copytree(CHECKOUT / "src/mlassay", workspace / "src/mlassay")
        for path in workspace.iterdir():
            if path.name != "src":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.rmtree(temp, ignore_errors=True)
        temp.mkdir()
        return workspace, temp

    def start(self, workflow, event_name, sha=None, **given):
        return Run(self, workflow, event_name, _EVENT, sha or self.project.main, **given)

    def start_for_pull(self, pull, variables):
        head = pull["head"]
        name = "someone/suite" if head["repo"]["id"] == FORK_ID else REPOSITORY
        details = {"head": {"repo": {"full_name": name}}, "base": {"sha": self.project.main}}
        event = _EVENT | {"pull_request": details}
        return Run(self, "pull-request.yml", "pull_request", event, head["sha"], variables)

    def comment_on(self, run, source=OWN_ID, branch="change"):
        github = run.contexts["github"]
        event = run_event(github["sha"], int(run.id), github["event_name"], run.conclusion)
        event["workflow_run"] |= {"head_repository": {"id": source}, "head_branch": branch}
        return Run(self, "comment.yml", "workflow_run", event, self.project.main).execute()


def run_event(sha, number=1, event="pull_request", conclusion="success"):
    run = {"id": number, "event": event, "conclusion": conclusion, "html_url": f"/runs/{number}"}
    head = {"head_sha": sha, "head_branch": "change", "head_repository": {"id": OWN_ID}}
    return {"workflow_run": run | head}
