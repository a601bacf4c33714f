"""What must hold between the workflows, the plan and the checkout, and no linter knows."""

import re
import subprocess

import pytest
import yaml

from mlassay.ci.plan import PLAN_FILE, Plan
from mlassay.documents.reading import read_document
from support import CHECKOUT
from workflows.stand_ins.expressions import holds
from workflows.stand_ins.hub import MI250

PLAN = read_document(CHECKOUT / PLAN_FILE, Plan)
FILES = sorted((CHECKOUT / ".github").glob("*/**/*.yml"))
JOBS = {
    file.stem: yaml.safe_load(file.read_text())["jobs"]
    for file in FILES
    if file.parent.name == "workflows"
}


@pytest.mark.parametrize("workflow", ["pull-request", "nightly", "bring-up"])
def test_the_summary_judges_every_job_by_its_own_entry_in_the_plan(workflow):
    jobs = JOBS[workflow]
    needs = jobs["summary"]["needs"]
    judged = {needs} if isinstance(needs, str) else set(needs)
    assert judged == jobs.keys() - {"summary", "dashboard"}
    assert jobs["summary"]["if"] == "always()"
    for key in judged:
        steps = jobs[key]["steps"]
        planned = re.findall(r"github run (\S+)", "\n".join(s.get("run", "") for s in steps))
        kept = [step["if"] for step in steps if step.get("uses", "").endswith("keep-results")]
        assert jobs[key]["name"] == PLAN.jobs[key].name
        assert (planned, kept) == (([key], ["always()"]) if PLAN.jobs[key].checks else ([], []))
        assert ("if" in jobs[key]) == bool(PLAN.jobs[key].skipped_if)


def test_the_plan_holds_nothing_unused():
    assert PLAN.jobs.keys() <= {key for jobs in JOBS.values() for key in jobs}
    assert PLAN.checks.keys() == {check for job in PLAN.jobs.values() for check in job.checks}


def test_every_job_has_a_deadline():
    assert all("timeout-minutes" in job for jobs in JOBS.values() for job in jobs.values())


@pytest.mark.parametrize("workflow", ["pull-request", "nightly"])
@pytest.mark.parametrize("variables", [{}, MI250])
def test_an_mi250_job_is_queued_only_once_its_labels_are_set(workflow, variables):
    event = {"pull_request": {"head": {"repo": {"full_name": "ours"}}}}
    github = {"event_name": "pull_request", "repository": "ours", "event": event}
    own = [job for job in JOBS[workflow].values() if job["runs-on"] != "ubuntu-24.04"]
    queued = {holds(job["if"], {"github": github, "vars": variables}, True) for job in own}
    assert queued == {bool(variables)}


def test_what_the_small_project_stands_in_for_exists():
    words = {word for check in PLAN.checks for word in PLAN.command(check)}
    assert all((CHECKOUT / word).is_dir() for word in words if word.startswith("suites/"))
    scripts = "\n".join(file.read_text() for file in FILES)
    targets = " ".join(re.findall(r"run: make (.*)", scripts)).split()
    assert "test" in targets
    subprocess.run(["make", "--dry-run", *targets], cwd=CHECKOUT, check=True)
