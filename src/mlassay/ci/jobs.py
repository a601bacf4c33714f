"""Running a job's checks, and the files that the jobs of a workflow hand to each other."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from mlassay.ci.plan import Kind, WorkflowPlan
from mlassay.errors import BadFileError, UnfitError
from mlassay.process.signals import guarded
from mlassay.records import Redacted, Stored, read_results, write_stored
from mlassay.storage.cache import Cache, default_cache_root, digest_of
from mlassay.storage.files import write_atomically

RESULTS_FOLDER = Path("build/ci/results")
PROPOSALS_FOLDER = Path("build/ci/proposed")
VERDICT_FILE = Path("build/ci/verdict.json")

# This Python, so that the environment need not be activated.
_PROGRAMS = {"mlassay": [sys.executable, "-m", "mlassay"], "python": [sys.executable]}


class Receipt(Stored):
    """Written once a check has ended, so one that was killed has none."""

    file_format: Literal["mlassay_ci_receipt_v1"]
    exit_code: int
    checkout: Path
    """Where it ran. Its records name files under there, and another runner has them elsewhere."""


class WorkflowVerdict(Stored):
    """A workflow's summary, short enough for a comment or an issue."""

    file_format: Literal["mlassay_ci_verdict_v1"]
    red: bool
    markdown: Redacted


@dataclass(frozen=True)
class Part:
    """The folder of one check, or of one of its shards."""

    folder: Path

    @classmethod
    def of(cls, job: str, check: str, shard: str | None = None) -> Self:
        return cls(RESULTS_FOLDER / job / check / (shard or "all").replace("/", "-of-"))

    @classmethod
    def found(cls, job: str = "*", check: str = "*", folder: Path = RESULTS_FOLDER) -> list[Self]:
        return [cls(path) for path in sorted(folder.glob(f"{job}/{check}/*/"))]

    @property
    def results(self) -> Path:
        return self.folder / "results.json"

    @property
    def summary(self) -> Path:
        return self.folder / "summary.md"

    @property
    def report(self) -> Path:
        """A benchmark's or a history check's verdict. That of tests follows from their results."""
        return self.folder / "report.json"

    @property
    def receipt(self) -> Path:
        return self.folder / "receipt.json"


def run_job(plan: WorkflowPlan, key: str, shard: str | None, *, reuse: bool) -> dict[str, int]:
    """Run every check, also after one has failed, and return their exit codes.

    With `reuse`, a check of tests starts from its last results on this runner. They lie in the
    runner's cache, since a result holds only for the device and the driver that gave it.
    """
    checks = plan.checks_of(key)
    if shard and (whole := [check for check in checks if plan.kind(check) is not Kind.TESTS]):
        raise UnfitError(f"only tests can be sharded, and '{whole[0]}' is not 'mlassay run'")
    parts = {check: Part.of(key, check, shard) for check in checks}
    for part in parts.values():
        shutil.rmtree(part.folder, ignore_errors=True)
    return {check: _run_check(plan, check, part, shard, reuse) for check, part in parts.items()}


def _run_check(plan: WorkflowPlan, check: str, part: Part, shard: str | None, reuse: bool) -> int:
    command = plan.command(check)
    if shard:
        command.append(f"--shard={shard}")
    last_run = None
    if reuse and plan.kind(check) is Kind.TESTS:
        last_run = _last_run_of(command)
        command += _reuse_options(last_run)
    command.append(f"--summary-file={part.summary}")
    if plan.kind(check) is not Kind.HISTORY:
        command.append(f"--results-file={part.results}")
    if plan.kind(check) is not Kind.TESTS:
        command.append(f"--report-file={part.report}")
    print(f"$ {shlex.join(command)}", flush=True)
    part.folder.mkdir(parents=True)
    child = subprocess.Popen([*_PROGRAMS[command[0]], *command[1:]], env=guarded(os.environ))
    try:
        code = child.wait()
    finally:
        child.wait()  # A signal reaches it too, and it has tools to end and results to write.
    receipt = Receipt(file_format="mlassay_ci_receipt_v1", exit_code=code, checkout=Path.cwd())
    write_stored(part.receipt, receipt)
    if last_run and code in (0, 1):  # A run that stopped early would displace a whole one.
        with suppress(OSError):  # It only saves time.
            write_atomically(last_run, part.results.read_text())
    return code


def _last_run_of(command: list[str]) -> Path:
    return Cache(default_cache_root()).root / "last-runs" / digest_of(command)[:32] / "results.json"


def _reuse_options(last_run: Path) -> list[str]:
    # Whoever re-runs a job doubts its results.
    if os.environ.get("GITHUB_RUN_ATTEMPT", "1") != "1" or not last_run.exists():
        return []
    try:
        read_results(last_run)
    except BadFileError as error:  # Another pull request may have changed the format.
        print(f"every test runs: {error}")
        return []
    return [f"--reuse-results={last_run}"]
