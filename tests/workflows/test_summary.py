"""`mlassay github run` and `summary`, when jobs hand over less than they should."""

import json
from pathlib import Path

import pytest

from mlassay.ci.jobs import VERDICT_FILE, Part, Receipt, WorkflowVerdict
from mlassay.ci.posts import VERDICT_LIMIT
from mlassay.records import Failure, read_results, read_stored, write_results, write_stored
from mlassay.report.verdicts import ReportFile, Verdict
from perf_samples import WRONG_OUTPUT, benchmark, run_of
from support import write_case, write_config

PLAN = {
    "file_format": "mlassay_ci_plan_v1",
    "checks": {"ops": "mlassay run suites", "times": "mlassay bench absent"},
    "jobs": {
        "cpu": {"name": "CPU", "checks": ["ops"]},
        "gpu": {"name": "GPU", "checks": ["times"], "skipped_if": "there is none"},
        "lint": {"name": "Lint"},
    },
}


def write_plan(**changes):
    Path(".github").mkdir(exist_ok=True)
    Path(".github/plan.json5").write_text(json.dumps(PLAN | changes, indent=1))


def hand_over(job, check, *benchmarks, code=0, status=None, details=""):
    """With a `status`, the check is a benchmark."""
    part, run = Part.of(job, check), run_of(*benchmarks)
    write_results(part.results, run if status else run.as_test_results())
    if status:
        verdict = Verdict(status=status, line="as reported")
        write_stored(part.report, ReportFile(verdict=verdict, sections=[verdict.heading, details]))
    write_stored(
        part.receipt, Receipt(file_format="mlassay_ci_receipt_v1", exit_code=code, checkout="/x")
    )
    return part


@pytest.fixture
def summarize(github):
    write_plan()

    def run(**endings):
        needs = json.dumps({key: {"result": end, "outputs": {}} for key, end in endings.items()})
        code, _ = github("summary", "--needs", needs)
        verdict = read_stored(VERDICT_FILE, WorkflowVerdict)
        assert code == verdict.red == verdict.markdown.startswith("## ❌")
        return verdict.markdown

    return run


def test_only_whole_and_verified_work_gets_a_tick(summarize):
    hand_over("cpu", "ops", benchmark())
    start = "## ✅ 2 checks passed\n\n| Job | Check | Result |"
    assert summarize(cpu="success", lint="success").startswith(start)
    assert summarize(cpu="success", gpu="skipped").startswith("## ⚪ Nothing failed, with 1 not")
    hand_over("gpu", "times", benchmark(), status="doubtful")
    assert summarize(gpu="success").startswith("## ⚪ Nothing failed, with 1 inconclusive")


@pytest.mark.parametrize("ending", ["failure", "cancelled", "skipped"])
def test_a_job_that_ended_badly_is_red_whatever_its_files_say(summarize, ending):
    hand_over("cpu", "ops", benchmark())
    assert summarize(cpu=ending).startswith("## ❌ Failed: CPU\n")
    assert summarize(lint=ending).startswith("## ❌ Failed: Lint\n")


@pytest.mark.parametrize(("job", "check"), [("cpu", "ops"), ("gpu", "times")])
@pytest.mark.parametrize("file", ["results", "receipt"])
def test_a_lost_or_damaged_file_is_red(summarize, job, check, file):
    assert "❌ It left no results" in summarize(**{job: "success"})
    part = hand_over(job, check, benchmark(), status="green" if job == "gpu" else None)
    assert summarize(**{job: "success"}).startswith("## ✅")
    getattr(part, file).write_text("{")
    assert "❌ Lost results" in summarize(**{job: "success"})
    getattr(part, file).unlink()
    assert summarize(**{job: "success"}).startswith("## ❌")


def test_a_tick_in_markdown_is_no_verdict(summarize):
    part = hand_over("gpu", "times", benchmark(), status="green")
    part.report.unlink()
    part.summary.write_text("## ✅ Fine\n")
    text = summarize(gpu="success")
    assert text.startswith("## ❌ Failed: GPU")
    assert "Lost results" in text


def test_an_exit_code_outweighs_green_results(summarize):
    hand_over("cpu", "ops", benchmark(), code=-9)
    assert "❌ It exited with -9, after: 1 passed" in summarize(cpu="success")


@pytest.mark.slow
def test_a_check_that_cannot_start_replaces_its_earlier_results(github):
    write_plan()
    hand_over("gpu", "times", benchmark(), status="green")
    assert github("run", "gpu")[0] == 1
    code, printed = github("summary", "--jobs", "gpu")
    assert code == 1
    assert "GPU, times: It exited with 4" in printed


@pytest.mark.slow
def test_a_job_reuses_its_last_results_only_if_asked_and_not_when_re_run(
    github, tmp_path, monkeypatch, shared_cache
):
    def reuses(*options):
        assert github("run", "cpu", *options)[0] == 0
        (record,) = read_results(Part.of("cpu", "ops").results).records
        return bool(record.reused_from)

    write_case(tmp_path / "cases/abs")
    config = write_config(tmp_path / "cpu.json")
    write_plan(checks=PLAN["checks"] | {"ops": f"mlassay run cases --config-files {config}"})
    assert [reuses("--reuse"), reuses("--reuse"), reuses()] == [False, True, False]
    with monkeypatch.context() as patch:
        patch.setenv("GITHUB_RUN_ATTEMPT", "2")
        assert not reuses("--reuse")
    for stored in shared_cache.glob("*/last-runs/*/results.json"):
        stored.write_text("{")
    assert not reuses("--reuse")


def test_long_results_are_cut_between_blocks_and_names_stay_text(summarize):
    def failed(n):
        failure = WRONG_OUTPUT["failure"].model_dump() | {"cause": f"c{n}", "details": "é" * 1500}
        return benchmark(f"<b>|*{n}*", **WRONG_OUTPUT | {"failure": Failure(**failure)})

    hand_over("cpu", "ops", *map(failed, range(100)), code=1)
    hand_over("gpu", "times", benchmark(), status="green", details="```\n" + "x\n" * 40_000 + "```")
    text = summarize(cpu="failure", gpu="success")
    assert 20_000 < len(text.encode()) <= VERDICT_LIMIT
    assert "as reported\n\nSome sections are left out" in text
    assert text.count("<details>") == text.count("</details>")
    assert text.count("```") % 2 == 0
    assert r"| &lt;b&gt;\|\*0\* |" in text
    assert "<b>" not in text


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["run", "cpuu"], "no job 'cpuu'; did you mean 'cpu'?"),
        ({}, ["run", "lint"], "has no checks"),
        ({}, ["summary", "--jobs", "lint"], "has no checks"),
        ({}, ["run", "gpu", "--shard", "1/2"], "only tests can be sharded"),
        ({}, ["summary", "--needs", "{}"], "names no job"),
        ({}, ["summary", "--needs", '{"cpu": {"result": ""}}'], "cpu.result"),
        ({"checks": {"ops": "true"}}, ["run", "cpu"], "plan.json5:4: checks.ops: it must start"),
        ({"checks": {"op": "mlassay run"}}, ["run", "cpu"], "unknown check 'ops'"),
        ({"test_arguments": "-k 'open"}, ["run", "cpu"], "No closing quotation"),
    ],
)
def test_bad_input_gets_one_clear_message(github, changes, arguments, message):
    write_plan(**changes)
    code, printed = github(*arguments)
    assert code == 4
    assert message in printed
