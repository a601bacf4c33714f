"""Which results of a stored run may stand for running a test again.

A result is what the program did: its outputs' errors, or how it failed. The outcome is not kept,
so today's lists and golden values judge it. The test still compiles, to find its `run_key`.
"""

from pathlib import Path

from mlassay.records import (
    LOADED_CODE_DIGEST,
    EarlierRun,
    FailureKind,
    Record,
    Stage,
    Step,
    read_results,
)

_LASTING = (FailureKind.WRONG_OUTPUT, FailureKind.MEMORY_FAULT)
# A busy machine can cause these too, so only one that a list expected is taken to last.
_MAY_LAST = (FailureKind.DIAGNOSTIC, FailureKind.CRASH)


def reusable_records(path: Path) -> dict[str, Record]:
    """Return them by their keys. Each names the run in which it really ran."""
    results, records = read_results(path), {}
    for record in results.records:
        if record.run_key and record.runner and _would_repeat(record):
            record.kernels = []  # The new compile has its own.
            record.reused_from = record.reused_from or EarlierRun(
                started=results.started,
                runner=record.runner.name,
                tested_commit=record.runner.tested_commit,
                job_url=record.runner.job_url,
            )
            records[record.run_key] = record
    return records


def _would_repeat(record: Record) -> bool:
    if not record.stack or LOADED_CODE_DIGEST not in record.stack.details:
        return False
    if record.retried_failures or record.intermittent:
        return False
    if record.failure is None or record.failure.kind in _LASTING:
        return True
    return record.failure.kind in _MAY_LAST and record.outcome.green


def is_as_thorough(record: Record, *, runs: int, second_call: bool, seconds: float | None) -> bool:
    """Tell whether it ran as this test is asked to, and within this test's deadline."""
    if second_call and not (record.second_call_checked or record.failure):
        return False
    longest = max((step.seconds for step in run_steps(record)), default=0)
    return record.repeat == runs and (seconds is None or longest < seconds)


def run_steps(record: Record) -> list[Step]:
    steps = [step for step in record.steps if step.stage in (Stage.RUN, Stage.COMPARE)]
    return [step.model_copy(update={"cached": True}) for step in steps]
