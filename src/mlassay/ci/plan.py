"""The plan of CI: the commands that each job runs, so that a summary knows what to expect."""

import shlex
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mlassay.config.reading import Document, did_you_mean
from mlassay.errors import UnfitError

PLAN_FILE = Path(".github/plan.json5")
CALLER_JOB = "check"


class Kind(Enum):
    TESTS = auto()
    BENCHMARKS = auto()
    HISTORY = auto()


_STARTS = {
    ("mlassay", "run"): Kind.TESTS,
    ("mlassay", "bench"): Kind.BENCHMARKS,
    ("python", "benchmarks/benchmark_sdxl.py"): Kind.BENCHMARKS,
    ("mlassay", "history", "check"): Kind.HISTORY,
}


def _start_of(command: str) -> tuple[str, ...]:
    words = tuple(shlex.split(command))
    for start in _STARTS:
        if words[: len(start)] == start:
            return start
    raise ValueError(f"it must start with one of: {', '.join(map(' '.join, _STARTS))}")


def _splits(text: str) -> str:
    shlex.split(text)
    return text


def _is_known(command: str) -> str:
    _start_of(command)
    return command


PlanName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]
"""It becomes the name of a file and of an artifact."""
Arguments = Annotated[str, AfterValidator(_splits)]


class PlannedJob(Document):
    name: str
    """As the workflow names it."""
    checks: tuple[PlanName, ...] = ()
    """With none, the job is judged by how it ended."""
    skipped_if: str | None = None
    """When the workflow leaves it out. Without this, a skip is red."""


class WorkflowPlan(Document):
    file_format: Literal["mlassay_ci_plan_v1"]
    test_arguments: Arguments = ""
    """For every `mlassay run`, before its own."""
    benchmark_arguments: Arguments = ""
    checks: dict[PlanName, Annotated[str, AfterValidator(_is_known)]]
    """Command lines. They are split as by a shell, but none runs them."""
    jobs: dict[PlanName, PlannedJob]
    """By their ids in the workflows."""

    @model_validator(mode="after")
    def _checks_exist(self) -> Self:
        for key, job in self.jobs.items():
            for check in job.checks:
                if check not in self.checks:
                    hint = did_you_mean(check, self.checks)
                    raise ValueError(f"the job '{key}' names the unknown check '{check}'{hint}")
        return self

    def job(self, key: str) -> PlannedJob:
        if key not in self.jobs:
            hint = did_you_mean(key, self.jobs) or f"; it has {', '.join(self.jobs)}"
            raise UnfitError(f"the plan has no job '{key}'{hint}")
        return self.jobs[key]

    def checks_of(self, key: str) -> tuple[str, ...]:
        if not (checks := self.job(key).checks):
            raise UnfitError(f"the job '{key}' has no checks: its commands are in the workflow")
        return checks

    def kind(self, check: str) -> Kind:
        return _STARTS[_start_of(self.checks[check])]

    def command(self, check: str) -> list[str]:
        start = _start_of(self.checks[check])
        shared = {Kind.TESTS: self.test_arguments, Kind.BENCHMARKS: self.benchmark_arguments}
        own = shlex.split(self.checks[check])[len(start) :]
        return [*start, *shlex.split(shared.get(_STARTS[start], "")), *own]


def callers_plan(tests: str, gate: str) -> WorkflowPlan:
    """Return the plan of gate.yml, whose caller gives the arguments of its two checks."""
    # The gate comes first, since the cost of a compile from the cache is not judged.
    checks = {"gate": f"mlassay bench {gate}", "tests": f"mlassay run {tests}"}
    for name, command in checks.items():
        try:
            shlex.split(command)
        except ValueError as error:
            raise UnfitError(f"the arguments of '{name}' cannot be split: {error}") from error
    job = PlannedJob(name="mlassay", checks=tuple(checks))
    return WorkflowPlan(file_format="mlassay_ci_plan_v1", checks=checks, jobs={CALLER_JOB: job})
