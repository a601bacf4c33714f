"""Checking a red result from a resident against a run in a fresh process.

The command that a failure offers starts a fresh process, so it must be known to fail there too.
"""

from mlassay.pipeline.stages import Attempt

NOT_REPEATED = "only in the resident runtime"


def needs_confirming(attempt: Attempt) -> bool:
    """A test that has cost one device is not given another."""
    job = attempt.job
    return job.resident is not None and not attempt.devices.is_lost(job.device)


def confirmed(first: Attempt, fresh: Attempt) -> Attempt:
    """Return the attempt whose result stands.

    That is the fresh one, unless it would hide a failure of the first.
    """
    failure = first.failure
    if failure is None or (fresh.failure and fresh.failure.kind is failure.kind):
        first.job.discard_folder()
        return fresh
    fresh.job.discard_folder()
    assert first.job.resident is not None
    first.job.resident.replace()  # An earlier test may have damaged it.
    instead = f"ended otherwise: {fresh.failure.cause}" if fresh.failure else "passed"
    note = (
        f"This did not repeat: in a fresh process, the command below {instead}. The fault is "
        "intermittent, or it needs a device that has run other tests."
    )
    cause, details = f"{failure.cause} ({NOT_REPEATED})", f"{note}\n{failure.details}"
    first.failure = failure.model_copy(update={"cause": cause, "details": details})
    return first
