"""A red job's triage reaches the tracking issue."""

from harness import run_cases
from mlassay.ci.files import Part
from mlassay.ci.posts import BODY_LIMIT
from support import UNCOMPILABLE, write_case
from triage.faults import write_run
from workflows.test_posts import RED, write_verdict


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

    with (part.folder / "triage/report.md").open("a") as report:
        report.write(f"\n### 2. Long\n\n{'word ' * BODY_LIMIT}")
    github("issue")
    assert api.issues[0]["body"] == f"{body}\n\nThe rest of the triage is in the artifacts."
