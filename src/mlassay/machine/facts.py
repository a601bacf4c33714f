"""Facts about this machine and this copy of the harness, for records and cache keys."""

import os
import platform
import re
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

from mlassay.errors import UnfitError
from mlassay.process.command import Command
from mlassay.process.running import run_tool
from mlassay.records import Runner

_PACKAGE = Path(__file__).resolve().parents[1]


def bundle_root() -> Path:
    """Return the folder that holds `configs/` and `suites/`: the checkout, or a wheel's copy."""
    packaged = _PACKAGE / "bundled"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1]


@cache
def cpu_identity() -> tuple[str, str]:
    """Return the processor's model and its instruction sets, which `host` targets depend on."""
    info = Path("/proc/cpuinfo")
    text = info.read_text().partition("\n\n")[0] if info.exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    model = fields.get("model name") or platform.processor() or platform.machine()
    features = ("cpu family", "model", "flags", "CPU part", "Features")
    return model, " ".join(fields.get(name, "") for name in features)


@cache
def this_runner() -> Runner:
    env = os.environ
    job = [env.get(f"GITHUB_{part}") for part in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return Runner(
        name=env.get("RUNNER_NAME") or platform.node(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=cpu_identity()[0],
        cores=os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        python=platform.python_version(),
        harness_version=version("mlassay"),
        harness_commit=_checkout_commit(),
        tested_commit=env.get("GITHUB_SHA"),
        job_url="{}/{}/actions/runs/{}".format(*job) if all(job) else None,
    )


def _checkout_commit() -> str | None:
    if not (bundle_root() / ".git").exists() or not shutil.which("git"):
        return None
    try:
        head = run_tool(Command(["git", "rev-parse", "HEAD"], bundle_root()), timeout=10)
    except (UnfitError, OSError):  # The record of a machine's fault must not fail on it too.
        return None
    return head.stdout.strip() if head.exit_code == 0 else None
