"""Executes a workflow file: its jobs in turn, its `run:` steps in bash, and its own actions.

Jobs get a clean checkout, and share only artifacts. GitHub's own actions are imitated.
"""

import json
import os
import shutil
import subprocess
from fnmatch import fnmatch
from itertools import product

import yaml

from support import CHECKOUT

from .api import REPOSITORY
from .expressions import evaluate, expand, expand_all, holds
from .project import git


class Run:
    def __init__(self, hub, workflow, event_name, event, sha, variables=None, inputs=None):
        self.hub, self.id = hub, str(len(hub.runs) + 1)
        hub.runs[self.id] = self
        self.folder = hub.folder / f"run-{self.id}"
        self.artifacts = self.folder / "artifacts"
        self.artifacts.mkdir(parents=True)
        (self.folder / "event.json").write_text(json.dumps(event))
        self.workflow = yaml.safe_load((CHECKOUT / ".github/workflows" / workflow).read_text())
        github = {"event_name": event_name, "event": event, "sha": sha, "run_attempt": 1}
        github |= {"repository": REPOSITORY, "ref_name": "main"}
        self.contexts = {"github": github, "vars": variables or {}, "inputs": inputs or {}}
        self.needs, self.labels, self.log = {}, {}, ""

    @property
    def endings(self):
        return {key: job["result"] for key, job in self.needs.items()}

    @property
    def conclusion(self):
        return "failure" if "failure" in self.endings.values() else "success"

    def summary_of(self, job):
        return (self.folder / f"{job}.md").read_text()

    def execute(self, *only):
        """Run all jobs, or these again. The files list each job after those that it needs."""
        for key, job in self.workflow["jobs"].items():
            if key in only or not only:
                self.needs[key] = self._execute_job(key, job)
        return self

    def _execute_job(self, key, job):
        names = job.get("needs", [])
        needs = {name: self.needs[name] for name in ([names] if isinstance(names, str) else names)}
        contexts = self.contexts | {"needs": needs}
        succeeded = all(needed["result"] == "success" for needed in needs.values())
        if not holds(job.get("if"), contexts, succeeded):
            return {"result": "skipped", "outputs": {}}
        hosted = "${{" not in job["runs-on"]
        self.labels[key] = job["runs-on"] if hosted else evaluate(job["runs-on"][3:-2], contexts)
        permissions = job.get("permissions", self.workflow["permissions"])
        token = ",".join(["read", *(name for name in permissions if permissions[name] == "write")])
        matrix = job.get("strategy", {}).get("matrix", {})
        legs = [dict(zip(matrix, values, strict=True)) for values in product(*matrix.values())]
        passed = True
        for leg in legs:
            own = contexts | {"matrix": leg, "strategy": {"job-total": len(legs)}, "steps": {}}
            own["github"] = own["github"] | {"job": key, "token": token}
            passed &= Job(self, own, "hosted" if hosted else "self-hosted").steps(job["steps"])
        outputs = expand_all(job.get("outputs"), own)
        return {"result": "success" if passed else "failure", "outputs": outputs}


class Job:
    def __init__(self, run, contexts, machine):
        self.run, self.hub = run, run.hub
        self.workspace, temp = self.hub.clean_machine(machine)
        github, api = contexts["github"], self.hub.api.url
        (summary := run.folder / f"{github['job']}.md").write_text("")
        env = expand_all(run.workflow.get("env"), contexts)
        self.contexts = contexts | {"env": env, "runner": {"temp": temp}}
        self.environment = env | {
            "GITHUB_API_URL": api,
            "GITHUB_SERVER_URL": api,
            "GITHUB_EVENT_PATH": str(run.folder / "event.json"),
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ID": run.id,
            "GITHUB_SHA": github["sha"],
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_WORKSPACE": str(self.workspace),
            "RUNNER_TEMP": str(temp),
            "CALLS": str(self.hub.calls),
            "PYTEST_XDIST_AUTO_NUM_WORKERS": "0",  # Workers cost more than two cases do.
            "PYTHONDONTWRITEBYTECODE": "",  # Or each step would compile the copied package.
        }

    def steps(self, steps, contexts=None):
        contexts, succeeded = contexts or self.contexts, True
        for step in steps:
            if holds(step.get("if"), contexts, succeeded):
                passed = (self._shell if "run" in step else self._action)(step, contexts)
                contexts["steps"][step.get("id")] = {"outcome": "success" if passed else "failure"}
                succeeded &= passed
        return succeeded

    def _shell(self, step, contexts):
        done = subprocess.run(
            ["bash", "-e", "-c", step["run"]],
            cwd=self.workspace,
            env=os.environ | self.environment | expand_all(step.get("env"), contexts),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"== {contexts['github']['job']}: {step['run']}\n{done.stdout}")
        self.run.log += done.stdout
        return done.returncode == 0

    def _action(self, step, contexts):
        given = expand_all(step.get("with"), contexts)
        if not step["uses"].startswith("./"):
            name = step["uses"].removeprefix("actions/").partition("@")[0]
            return getattr(self, f"_{name.replace('-', '_')}")(given)
        folder = self.workspace / step["uses"]
        action = yaml.safe_load((folder / "action.yml").read_text())
        assert given.keys() <= action["inputs"].keys()
        inputs = {
            name: given[name] if name in given else expand(declared["default"], contexts)
            for name, declared in action["inputs"].items()
        }
        # An action sees neither `vars` nor `needs`.
        inner = {name: contexts[name] for name in ("env", "runner")}
        inner |= {"github": contexts["github"] | {"action_path": folder}, "inputs": inputs}
        return self.steps(action["runs"]["steps"], inner | {"steps": {}})

    def _checkout(self, given):
        (folder := self.workspace / given.get("path", "")).mkdir(parents=True, exist_ok=True)
        git(folder, "init")
        git(folder, "remote", "add", "origin", self.hub.project.remote)
        git(folder, "fetch", "origin", given.get("ref", self.contexts["github"]["sha"]))
        git(folder, "checkout", "FETCH_HEAD")
        return True

    def _setup_python(self, _given):
        return True

    def _upload_artifact(self, given):
        source, target = self.workspace / given["path"], self.run.artifacts / given["name"]
        if not source.exists():
            return given.get("if-no-files-found") != "error"
        if target.exists() and given.get("overwrite") != "True":
            return False
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)
        return True

    def _download_artifact(self, given):
        assert "name" in given or given["merge-multiple"] == "True"
        artifacts = self.hub.runs[given.get("run-id", self.run.id)].artifacts.iterdir()
        found = [x for x in artifacts if fnmatch(x.name, given.get("name") or given["pattern"])]
        for artifact in found:
            shutil.copytree(artifact, self.workspace / given["path"], dirs_exist_ok=True)
        return bool(found) or "pattern" in given

    _upload_pages_artifact = _upload_artifact

    def _deploy_pages(self, given):
        self.hub.site = self.run.artifacts / given["artifact_name"]
        return self.hub.site.exists()
