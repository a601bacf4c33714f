"""Running the checks of one job, for `mlassay github run`."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from mlassay.ci.files import Part, Receipt
from mlassay.ci.plan import Kind, WorkflowPlan
from mlassay.errors import UnfitError
from mlassay.process.signals import guarded
from mlassay.records import write_stored

# This Python, so that the environment need not be activated.
_PROGRAMS = {"mlassay": [sys.executable, "-m", "mlassay"], "python": [sys.executable]}


def run_job(plan: WorkflowPlan, key: str, shard: str | None) -> dict[str, int]:
    """Run every check, also after one has failed, and return their exit codes."""
    checks = plan.checks_of(key)
    if shard and (whole := [check for check in checks if plan.kind(check) is not Kind.TESTS]):
        raise UnfitError(f"only tests can be sharded, and '{whole[0]}' is not 'mlassay run'")
    parts = {check: Part.of(key, check, shard) for check in checks}
    for part in parts.values():
        shutil.rmtree(part.folder, ignore_errors=True)
    return {check: _run_check(plan, check, part, shard) for check, part in parts.items()}


def _run_check(plan: WorkflowPlan, check: str, part: Part, shard: str | None) -> int:
    command = plan.command(check)
    if shard:
        command.append(f"--shard={shard}")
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
    return code
