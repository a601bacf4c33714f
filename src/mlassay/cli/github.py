"""The steps of the GitHub workflows. Run them in the checkout's root. Their files go to build/ci.

`comment` and `issue` need GITHUB_API_URL, GITHUB_REPOSITORY and GITHUB_TOKEN.
"""

import argparse
import re
import shutil
import sys
import time
from pathlib import Path
from typing import get_args

from pydantic import RootModel

from mlassay.bench.results import read_any_results
from mlassay.ci.history_branch import append_to_branch
from mlassay.ci.jobs import RESULTS_FOLDER, VERDICT_FILE, Part, WorkflowVerdict, run_job
from mlassay.ci.judging import (
    CheckResult,
    JobEnding,
    judge_jobs,
    propose_lists,
    render_workflow,
    workflow_verdict,
)
from mlassay.ci.plan import CALLER_JOB, PLAN_FILE, WorkflowPlan, callers_plan
from mlassay.ci.posts import (
    VERDICT_LIMIT,
    Repository,
    finished_run,
    own_run,
    post_comment,
    read_verdict,
    track_issue,
)
from mlassay.ci.step_summary import summary_room, write_summary
from mlassay.ci.triaging import TRIAGE_FOLDER, red_test_runs, room_for_triage, with_triage
from mlassay.cli import timing_common
from mlassay.cli import triage as triage_command
from mlassay.cli.common import add_action
from mlassay.config.reading import read_document
from mlassay.errors import BadFileError, UnfitError
from mlassay.history.store import entries_of
from mlassay.options import full_path
from mlassay.pipeline.options import RunOptions
from mlassay.records import Stored, parse_stored, read_results, write_stored
from mlassay.text.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    job = add_action(actions, "run", _run)
    job.add_argument("job", metavar="JOB", help=f"a job in {PLAN_FILE}")
    job.add_argument("--shard", type=shard, metavar="I/N", help="run the I-th of N parts of it")

    triage_command.add_limits(add_action(actions, "triage", _triage))

    summary = add_action(actions, "summary", _summary)
    jobs = summary.add_mutually_exclusive_group(required=True)
    jobs.add_argument("--jobs", nargs="+", metavar="JOB", help="the jobs, if they were run here")
    jobs.add_argument("--needs", metavar="JSON", help="in a workflow, toJSON(needs)")
    timing_common.add_summary_file(summary)

    check = add_action(actions, "check", _check)
    check.add_argument("--tests", required=True, metavar="ARGUMENTS", help="for 'mlassay run'")
    check.add_argument("--gate", required=True, metavar="ARGUMENTS", help="for 'mlassay bench'")
    timing_common.add_summary_file(check)
    for testing in (job, check):
        text = "keep this machine's last result of each test that has not changed"
        testing.add_argument("--reuse", action="store_true", help=text)

    add = add_action(actions, "history", _history).add_argument
    text = "the jobs' results (default: %(default)s)"
    add("--results", type=Path, default=RESULTS_FOLDER, metavar="DIR", help=text)
    add("--history", type=full_path, required=True, metavar="DIR", help="copy the history here")
    add("--remote", default="origin", help="a git remote or its URL (default: %(default)s)")
    add("--branch", default="history", help="the history's branch (default: %(default)s)")

    comment = add_action(actions, "comment", _comment)
    text = "comment from within a pull request's run, whose checks ended so"
    comment.add_argument("--ending", choices=get_args(JobEnding), help=text)
    for posting in (comment, add_action(actions, "issue", _issue)):
        add = posting.add_argument
        text = "the file that 'github summary' wrote (default: %(default)s)"
        add("--verdict", type=Path, default=VERDICT_FILE, metavar="FILE", help=text)
        text = "the account that the token posts as (default: %(default)s)"
        add("--author", default="github-actions[bot]", metavar="LOGIN", help=text)


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def shard(text: str) -> str:
    if not re.fullmatch(r"\d+/\d+", text):
        raise ValueError(text)
    return text


def _run(args: argparse.Namespace) -> int:
    """Run a job's checks, and keep their results. The exit code is 1 if any fails."""
    codes = run_job(read_document(PLAN_FILE, WorkflowPlan), args.job, args.shard, reuse=args.reuse)
    for check, code in codes.items():
        print(f"{check}: exited with {code}" if code else f"{check}: as expected")
    return int(any(codes.values()))


def _triage(args: argparse.Namespace) -> int:
    """Run 'mlassay triage' on this job's red tests, and keep the reports with their results."""
    deadline, parts = time.monotonic() + args.budget, red_test_runs()
    for index, part in enumerate(parts):
        shutil.rmtree(folder := part.folder / TRIAGE_FOLDER, ignore_errors=True)
        share = (deadline - time.monotonic()) / (len(parts) - index)
        records = read_results(part.results).records
        triage_command.triage(records, folder, share, args.releases, RunOptions())
    return 0


def _summary(args: argparse.Namespace) -> int:
    """Summarize the jobs, and suggest XFAIL updates. The exit code is 1 if a job is red."""
    plan = read_document(PLAN_FILE, WorkflowPlan)
    return _summarize(judge_jobs(plan, _endings(args, plan)), args.summary_file)


def _check(args: argparse.Namespace) -> int:
    """Run a gate and tests without a plan, and write their summary. The exit code is 1 if red."""
    plan = callers_plan(args.tests, args.gate)
    run_job(plan, CALLER_JOB, None, reuse=args.reuse)
    return _summarize(judge_jobs(plan, {CALLER_JOB: "success"}), args.summary_file)


def _summarize(results: list[CheckResult], summary_file: Path | None) -> int:
    notes, red = propose_lists(results), any(result.red for result in results)
    if (room := summary_room(summary_file)) is not None:
        write_summary(summary_file, render_workflow(results, notes, room))
    brief = render_workflow(results, notes, VERDICT_LIMIT - room_for_triage())
    write_stored(
        VERDICT_FILE, WorkflowVerdict(file_format="mlassay_ci_verdict_v1", red=red, markdown=brief)
    )
    for result in results:
        name = ", ".join(filter(None, [result.job, result.check]))
        print(f"{result.status.mark} {name}: {result.line}")
    print(workflow_verdict(results))
    return int(red)


class _Needed(Stored):
    result: JobEnding


def _endings(args: argparse.Namespace, plan: WorkflowPlan) -> dict[str, JobEnding]:
    if args.jobs:  # Their files alone say how they went.
        return {key: "success" for key in args.jobs if plan.checks_of(key)}
    context = RootModel[dict[str, _Needed]]
    jobs = parse_stored(args.needs, context, "--needs is not a 'needs' context").root
    if not jobs:
        raise UnfitError("--needs names no job")
    return {key: job.result for key, job in jobs.items()}


def _history(args: argparse.Namespace) -> int:
    """Push all jobs' results to the history branch. The exit code is 1 if any is unreadable."""
    entries, damaged = [], False
    for path in (part.results for part in Part.found(folder=args.results) if part.results.exists()):
        try:
            entries += entries_of(read_any_results(path))
        except BadFileError as error:  # The night's other results are still worth keeping.
            print(f"left out: {error}", file=sys.stderr)
            damaged = True
    if not entries:
        raise UnfitError(f"{args.results} holds no results to add")
    added = append_to_branch(entries, args.remote, args.branch, args.history)
    print(f"added {counted(added, 'file')} to the branch {args.branch}")
    return int(damaged)


def _comment(args: argparse.Namespace) -> int:
    """Write or update the comment on the pull request that a finished run tested."""
    finished = own_run(args.ending) if args.ending else finished_run()
    for line in post_comment(Repository(), finished, read_verdict(args.verdict), args.author):
        print(line)
    return 0


def _issue(args: argparse.Namespace) -> int:
    """Open or update the tracking issue if the summary is red, and close it otherwise."""
    print(track_issue(Repository(), with_triage(read_verdict(args.verdict)), args.author))
    return 0
