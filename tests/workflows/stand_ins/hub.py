"""A repository on GitHub: its project, its API and its runs, which `act` executes."""

import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import yaml

from support import CHECKOUT

from .actions import write_action
from .api import FORK_ID, OWN_ID, REPOSITORY, run_event
from .project import Project

MI250 = {"MI250_RUNNER": '["self-hosted", "mi250"]'}
_TEXT = "".join(file.read_text() for file in (CHECKOUT / ".github").glob("*/**/*.yml"))
PINNED = {name: use for use, name in re.findall(r"uses: (actions/([\w-]+)@\w+)", _TEXT)}
_LABELS = ("ubuntu-24.04", "mi250", "new")
_EVENT = {"repository": {"default_branch": "main"}, "ref": "refs/heads/main"}


class Hub:
    def __init__(self, folder, api, package):
        # By default act's servers listen on the machine's outward address.
        assert not _has_routes(), "run these in a network namespace: use .ci/check_workflows"
        self.folder, self.api, self.project = folder, api, Project(folder)
        self.calls, self.package = folder / "calls.txt", package
        self.running = self.project
        """The repository whose workflows start."""
        self.actions = {use: write_action(name, folder / "actions") for name, use in PINNED.items()}
        self.actions["OWNER/mlassay@COMMIT"] = self.project.folder
        for name, tag in (("checkout", "v6"), ("upload-artifact", "v7")):  # As the docs have them.
            self.actions[f"actions/{name}@{tag}"] = self.actions[PINNED[name]]
        self.run_count = 0

    def start(self, workflow, event_name, event=None, variables=None):
        """Run a workflow on the project's last commit."""
        self.run_count += 1
        return Run(self, workflow, event_name, _EVENT | (event or {}), variables or {})

    def start_for_pull(self, pull, variables=None, workflow="pull-request.yml"):
        head = pull["head"]
        name = "someone/suite" if head["repo"]["id"] == FORK_ID else REPOSITORY
        head = head | {"repo": head["repo"] | {"full_name": name}}
        details = {"head": head, "base": {"sha": self.running.main}}
        event = {"pull_request": details, "number": pull["number"]}
        return self.start(workflow, "pull_request", event, variables)

    def comment_on(self, run, sha, source=OWN_ID, branch="change"):
        event = run_event(sha, run.id, run.event_name, run.conclusion)
        event["workflow_run"] |= {"head_repository": {"id": source}, "head_branch": branch}
        return self.start("comment.yml", "workflow_run", event)


class Run:
    """A finished run. `endings` has each job that was not skipped."""

    def __init__(self, hub, workflow, event_name, event, variables):
        self.id, self.event_name = hub.run_count, event_name
        self.artifacts = hub.folder / f"artifacts/{self.id}"
        self.artifacts.mkdir(parents=True)
        self.endings, self.summaries, self.log = {}, defaultdict(str), ""
        (event_file := hub.folder / "event.json").write_text(json.dumps(event))
        file = hub.running.folder / ".github/workflows" / workflow
        command = [
            *("act", event_name, "--json", f"--workflows={file}", f"--eventpath={event_file}"),
            *("--no-cache-server", "--action-offline-mode", "--no-skip-checkout"),
            "--container-daemon-socket=-",
            f"--action-cache-path={hub.folder / 'runners'}",
            f"--secret=GITHUB_TOKEN={_token(file)}",
            *(f"--platform={label}=-self-hosted" for label in _LABELS),
            *(f"--local-repository={use}={folder}" for use, folder in hub.actions.items()),
            *(f"--var={name}={value}" for name, value in variables.items()),
            *(f"--env={name}={value}" for name, value in self._environment(hub).items()),
        ]
        own = {"ACT_DISABLE_VERSION_CHECK": "1", "XDG_CONFIG_HOME": str(hub.folder / "config")}
        done = subprocess.run(
            command, cwd=hub.running.folder, env=os.environ | own, capture_output=True, text=True
        )
        for line in done.stdout.splitlines():
            self._read(json.loads(line))
        print(self.log, done.stderr)
        self.conclusion = "failure" if done.returncode else "success"

    def jobs_with(self, ending):
        return {job for job, ended in self.endings.items() if ended == ending}

    def _environment(self, hub):
        return {
            "GITHUB_API_URL": hub.api.url,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ID": self.id,
            "ARTIFACTS": self.artifacts.parent,
            "CALLS": hub.calls,
            "PACKAGE": hub.package,
            "REMOTE": hub.running.remote,
            "WORKFLOW_REMOTE": hub.project.remote,
            "PYTEST_XDIST_AUTO_NUM_WORKERS": 0,  # Workers cost more than two cases do.
        }

    def _read(self, entry):
        job = entry.get("jobID")
        if not entry["msg"].startswith("LocalRepositoryCache"):
            self.log += f"[{job}] {entry['msg'].rstrip()}\n"
        if entry.get("command") == "summary":
            self.summaries[job] += entry["content"]
        ending = entry.get("jobResult", "skipped")
        if ending != "skipped" and self.endings.get(job) != "failure":  # A matrix ends many times.
            self.endings[job] = ending


def _has_routes():
    """A network namespace of one's own starts with none."""
    _heading, *routes = Path("/proc/net/route").read_text().splitlines()
    return bool(routes)


def _token(workflow):
    """For the stand-in API: what the last job, which is the one that posts, may write."""
    *_, job = yaml.safe_load(workflow.read_text())["jobs"].values()
    writes = [name for name, level in job.get("permissions", {}).items() if level == "write"]
    return ",".join(["token-that-may-write", *writes])
