"""A red job's triage reaches the tracking issue."""

import pytest

from harness import run_cases
from mlassay.ci.jobs import Part
from mlassay.ci.posts import BODY_LIMIT
from mlassay.report.triage import SECTIONS_FILE, TriageReport
from perf_samples import WRONG_OUTPUT, benchmark
from support import UNCOMPILABLE, write_case
from triage.faults import write_run
from workflows.test_posts import RED, write_verdict
from workflows.test_summary import hand_over, write_plan


@pytest.mark.slow
def test_the_issue_quotes_as_many_causes_as_fit(github, api, tmp_path):
    part = Part.of("cpu-suites", "operators", "2/3")
    case = write_case(tmp_path / "case", source=UNCOMPILABLE)
    write_run(part.results, run_cases(case, "iree_cpu_default"))
    Part.of("cpu-suites", "killed").folder.mkdir(parents=True)
    assert github("triage", "--releases=0")[0] == 0
    write_verdict(RED)
    github("issue")
    body = api.issues[0]["body"]
    assert "under cpu-suites/operators/2-of-3/triage." in body
    assert "cause-1/repro/repro.sh fails in the same way" in body
    assert (part.folder / "triage/cause-1/repro/repro.sh").exists()

    sections = part.folder / "triage" / SECTIONS_FILE
    report = TriageReport.model_validate_json(sections.read_bytes())
    report.causes.append(f"### 2. Long\n\n{'word ' * BODY_LIMIT}")
    sections.write_text(report.model_dump_json())
    github("issue")
    assert api.issues[0]["body"] == f"{body}\n\nThe rest of the triage is in the artifacts."


def test_the_details_of_green_checks_do_not_crowd_the_triage_out(github, api):
    green = {f"job-{n}": {"name": "Green", "checks": ["ops"]} for n in range(12)}
    write_plan(jobs={"cpu": {"name": "CPU", "checks": ["ops"]}, **green})
    for job in green:
        hand_over(job, "ops", *(benchmark(f"onnx_ops/test_operator_{n}") for n in range(200)))
    part = hand_over("cpu", "ops", benchmark(**WRONG_OUTPUT), code=1)
    cause = f"### 1. Wrong numbers\n\n{'word ' * 2400}end"
    (part.folder / "triage").mkdir()
    report = TriageReport(heading="## Triage: 1 red test, 1 cause", causes=[cause])
    (part.folder / "triage" / SECTIONS_FILE).write_text(report.model_dump_json())
    assert github("summary", "--jobs", "cpu", *green)[0] == 1
    github("issue")
    assert api.issues[0]["body"].endswith(cause)
