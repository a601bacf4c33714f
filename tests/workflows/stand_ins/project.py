"""A small copy of this repository, with a bare remote.

The workflows, the plan and mlassay are the real ones. Every suite holds the same two cases, every
config is for the CPU, and nothing is installed: `make`, `pip` and `uv` note what they were asked.
"""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pyjson5

from support import ABS, CHECKOUT, write_config

CASES = ("unet", "vae_decoder")
_GROUPS = ("sdxl/tiny", "sdxl/full", "quantization/float", "models", "onnx_ops")
_IREE = find_spec("iree").submodule_search_locations[0]
_MAKEFILE = """\
.venv/run.stamp:
\t@echo make $@ >> $(CALLS); tools/python -m venv --clear .venv
lint test test-provider migraphx onnxruntime-migraphx:
\t@echo make $@ >> $(CALLS)
"""
_TOOLS = {
    # mlassay finds its bundled configs and suites beside its source, so each checkout gets that.
    "tools/python": 'mkdir -p "$4/bin" && cp tools/* "$4/bin" && cp -al "$PACKAGE" src',
    "tools/uv": 'echo uv "$@" >> "$CALLS"',
    "tools/mlassay": f'PYTHONPATH="$GITHUB_WORKSPACE/src" exec "{sys.executable}" -m mlassay "$@"',
    "tools/pip": f"""echo pip "$@" >> "$CALLS"
while [ $# -gt 0 ]; do
  case $1 in
    --constraint) test -f "$2" || exit 1 ;;
    --find-links) build=$2 ;;
    --target)
      if [ -n "$build" ]; then cp -R "$build" "$2"; else mkdir "$2" && ln -s "{_IREE}" "$2"; fi ;;
  esac
  shift
done""",
    ".ci/lint_workflows": 'echo lint_workflows >> "$CALLS"',
}


def git(folder, *arguments):
    author = ["-c", "user.name=dev", "-c", "user.email=dev@invalid", "-c", "commit.gpgsign=false"]
    command = ["git", *author, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def bare_remote(folder):
    git(folder, "init", "--bare", "--initial-branch=main", "remote.git")
    return folder / "remote.git"


class Clone:
    """An empty repository."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.remote, self.folder = bare_remote(folder), folder / "project"
        git(folder, "clone", self.remote, self.folder)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def push(self, branch):
        git(self.folder, "add", "--all")
        git(self.folder, "commit", "--allow-empty", "--message", "A change")
        git(self.folder, "push", "origin", f"HEAD:refs/heads/{branch}")
        return git(self.folder, "rev-parse", "HEAD").strip()


class Project(Clone):
    def __init__(self, folder):
        super().__init__(folder)
        shutil.copytree(CHECKOUT / ".github", self.folder / ".github")
        plan = (CHECKOUT / ".github/plan.json5").read_text()
        self.write_plan()
        for name in ("benchmarks/benchmark_sdxl.py", "constraints.txt"):
            self.write(name, (CHECKOUT / name).read_text())
        self.write("Makefile", _MAKEFILE)
        for name, script in _TOOLS.items():
            self.write(name, f"#!/bin/sh\n{script}\n").chmod(0o755)
        for config in (CHECKOUT / "configs").glob("*.json"):
            if config.stem in plan:
                self.write_config(config.stem)
        for group in _GROUPS:
            suite = {"file_format": "mlassay_suite_v1", "strict_checks": True}
            self.write(f"suites/{group.partition('/')[0]}/suite.json", json.dumps(suite))
            for case in CASES:
                self.write_case(f"{group}/{case}")
        self.write("suites/models/models.csv", "name,model,batch,precision\nrow,unet,1,fp32\n")
        self.write("suites/sdxl/layers/suite.json", json.dumps(suite | {"on_request": True}))
        self.layers = sorted(set(re.findall(r"sdxl/(layers/\w+)", plan)))
        for name in self.layers:
            self.write_case(f"sdxl/{name}")
        self.main = self.push("main")

    def write_plan(self, *, without=()):
        """Leaving out checks that another run executes saves starting them again."""
        plan = pyjson5.decode((CHECKOUT / ".github/plan.json5").read_text())
        plan["benchmark_arguments"] = "--budget 0.01"
        for job in plan["jobs"].values():
            job["checks"] = [check for check in job.get("checks", []) if check not in without]
        self.write(".github/plan.json5", json.dumps(plan))

    def write_config(self, name, **keys):
        write_config(self.folder / f"configs/{name}.json", config_name=name, **keys)

    def write_case(self, name, expected=(1, 2, 3, 4)):
        tensor = {"shape": [4], "dtype": "f32"}
        reference = {"file": "y.npy", "tolerances": {"f32": {"atol": 1e-6, "basis": "Exact."}}}
        case = {
            "file_format": "mlassay_case_v1",
            "modules": ["model.mlir"],
            "marks": ["full"] if "/full/" in name else [],
            "inputs": [{"name": "x", "values": [-1, 2, -3, 4]} | tensor],
            "outputs": [{"name": "y"} | tensor | reference],
        }
        self.write(f"suites/{name}/case.json", json.dumps(case))
        model = self.write(f"suites/{name}/model.mlir", ABS)
        np.save(model.with_name("y.npy"), np.array(expected, np.float32))

    def write_baselines(self, dispatches):
        for config in ("iree_gfx90a_default", "iree_gfx90a_tuned", "iree_gfx90a_o3"):
            figures = {"recorded": "2026-03-01", "dispatch_count": dispatches}
            cases = dict.fromkeys([*self.layers, *(f"sdxl/full/{case}" for case in CASES)], figures)
            file = {"file_format": "mlassay_baseline_v1", "config": config, "hardware": None}
            name = f"benchmarks/baselines/{config}/compile-only.json"
            self.write(name, json.dumps(file | {"cases": cases}))
