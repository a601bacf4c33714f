"""Stand-ins for the pinned actions. As a script: `actions.py ACTION`, with $INPUTS as JSON.

Artifacts are folders: $ARTIFACTS/RUN_ID/NAME.
"""

import json
import os
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

INPUTS = {
    "checkout": ("persist-credentials", "repository", "ref", "path"),
    "setup-python": ("python-version",),
    "upload-artifact": ("name", "path", "overwrite", "if-no-files-found"),
    "download-artifact": ("name", "pattern", "merge-multiple", "path", "run-id", "github-token"),
    "upload-pages-artifact": ("name", "path"),
    "deploy-pages": ("artifact_name",),
}


def write_action(name, folder):
    """Write the action's repository, and return it."""
    step = {
        "shell": "bash",
        "run": f'"{sys.executable}" -I -S "{__file__}" {name}',
        "env": {"INPUTS": "${{ toJSON(inputs) }}"},
    }
    inputs = {key: {"description": key} for key in INPUTS[name]}
    if name == "checkout":
        inputs["repository"]["default"] = "the run's own"
    action = {"name": name, "inputs": inputs, "runs": {"using": "composite", "steps": [step]}}
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "action.yml").write_text(json.dumps(action))
    return folder / name


def artifacts(run_id=None):
    return Path(os.environ["ARTIFACTS"], run_id or os.environ["GITHUB_RUN_ID"])


def checkout(given):
    (folder := Path(given["path"])).mkdir(parents=True, exist_ok=True)
    remote, ref = os.environ["REMOTE"], given["ref"] or os.environ["GITHUB_SHA"]
    if not given["repository"]:  # act leaves job.workflow_repository and job.workflow_sha empty.
        remote, ref = os.environ["WORKFLOW_REMOTE"], "main"
    for arguments in (
        ["init"],
        ["remote", "add", "origin", remote],
        ["fetch", "origin", ref],
        ["checkout", "FETCH_HEAD"],
    ):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def setup_python(given):
    assert given["python-version"]


def upload_artifact(given):
    source, target = Path(given["path"]), artifacts() / given["name"]
    if not source.exists():
        assert given.get("if-no-files-found") != "error", f"{source} is missing"
        return
    assert given.get("overwrite") == "true" or not target.exists()
    shutil.rmtree(target, ignore_errors=True)
    if source.is_dir():
        shutil.copytree(source, target)
    else:
        target.mkdir()
        shutil.copy(source, target)


def download_artifact(given):
    assert given["name"] or given["merge-multiple"] == "true"
    wanted = given["name"] or given["pattern"]
    found = [path for path in artifacts(given["run-id"]).iterdir() if fnmatch(path.name, wanted)]
    assert found or given["pattern"], f"there is no artifact {wanted}"
    for artifact in found:
        shutil.copytree(artifact, given["path"], dirs_exist_ok=True)


upload_pages_artifact = upload_artifact


def deploy_pages(given):
    shutil.copytree(artifacts() / given["artifact_name"], artifacts() / "deployed")


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](json.loads(os.environ["INPUTS"]))
