"""What must hold between the workflows, the plan and the checkout, and no linter knows."""

import re
import subprocess

import pytest
import yaml

from mlassay.ci.plan import PLAN_FILE, WorkflowPlan
from mlassay.config.reading import read_document
from support import CHECKOUT

PLAN = read_document(CHECKOUT / PLAN_FILE, WorkflowPlan)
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


def test_only_the_tests_of_a_pull_request_reuse_results():
    reusing = {file.stem for file in FILES if "--reuse" in file.read_text()}
    assert reusing == {"pull-request", "gate"}
    assert "--reuse" not in (CHECKOUT / PLAN_FILE).read_text()


def test_the_plan_holds_nothing_unused():
    assert PLAN.jobs.keys() <= {key for jobs in JOBS.values() for key in jobs}
    assert PLAN.checks.keys() == {check for job in PLAN.jobs.values() for check in job.checks}


def test_every_job_has_a_deadline():
    assert all("timeout-minutes" in job for jobs in JOBS.values() for job in jobs.values())


def test_no_other_job_has_the_name_of_the_required_check():
    names = [job["name"] for jobs in JOBS.values() for job in jobs.values()]
    assert names.count(JOBS["pull-request"]["summary"]["name"]) == 1


def test_a_step_that_runs_tests_gives_way_to_mlassay_since_a_cancel_signals_only_the_shell():
    scripts = "\n".join(file.read_text() for file in FILES)
    starts = re.findall(r'(\S+) \S+/mlassay"? (?:github )?run\b', scripts)
    assert set(starts) == {"exec"}


def test_what_the_small_project_stands_in_for_exists():
    words = {word for check in PLAN.checks for word in PLAN.command(check)}
    assert all((CHECKOUT / word).exists() for word in words if word.startswith("suites/"))
    scripts = "\n".join(file.read_text() for file in FILES)
    targets = " ".join(re.findall(r"run: make (.*)", scripts)).split()
    assert "test" in targets
    subprocess.run(["make", "--dry-run", *targets], cwd=CHECKOUT, check=True)
