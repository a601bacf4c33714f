"""What GitHub Actions tells a job about itself, for records and posts."""

import os

from mlassay.machine.facts import set_ci_job
from mlassay.storage.redaction import hide_variables


def job_url() -> str | None:
    parts = [os.environ.get(f"GITHUB_{part}") for part in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return "{}/{}/actions/runs/{}".format(*parts) if all(parts) else None


def identify_job() -> None:
    """Have this process's records name the runner, the commit and the job, but no secret.

    The command line, the pytest plugin and `mlassay.run` each call this as they start.
    """
    hide_variables(os.environ)
    set_ci_job(os.environ.get("RUNNER_NAME"), os.environ.get("GITHUB_SHA"), job_url())
