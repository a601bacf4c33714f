"""Running a program on a row's samples, and holding its accuracy against the row's limits."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mlassay.backends.job import Job
from mlassay.cases.calibration import Sample, read_samples
from mlassay.cases.case import Argument, Case, Invocation
from mlassay.cases.model_lists.accuracy import float_outputs
from mlassay.cases.onnx_model import graph_names
from mlassay.errors import BadFileError
from mlassay.metrics import ACCURACY, COSINE, NEXT_TOKEN, PSNR, TOP_1, Metric
from mlassay.numerics import agreement
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.pipeline.outcomes import list_for
from mlassay.records import AccuracyCheck, Failure, FailureKind, Stage, Step
from mlassay.text import wording

_Run = Callable[[Invocation], list[Tensor | None]]


def measure_accuracy(job: Job, invocation: Invocation, run: _Run) -> list[AccuracyCheck]:
    """Score the first output on each sample. A case without samples has no figures."""
    case, row = job.case, job.case.row
    if not (row and row.samples):
        return []
    job.enter(Stage.PREPARE)
    batches, count = read_samples(row.samples, case)
    expected, size = float_outputs(batches, job.files), case.batch_size
    _refuse_blank_outputs(expected, size)
    metrics = [metric for metric in ACCURACY if metric.name in row.accuracy]
    results: Iterable[Tensor] = _run_samples(job, invocation, run, batches, expected)
    if all(values.size == size for values in expected):
        # One value alone has a cosine of 1 or -1, and no range. So all are scored as one vector.
        if unfit := [metric for metric in metrics if metric not in (COSINE, PSNR)]:
            raise BadFileError(f"{unfit[0].label} does not fit an output of one value a sample")
        results = [np.concatenate(list(results), None)[None, :count]]
        expected, size = [np.concatenate(expected, None)[None, :count]], 1
    scores: dict[Metric, list[float]] = {metric: [] for metric in metrics}
    for index, actual in enumerate(results):
        for metric, found in scores.items():
            found += _scores(metric, actual, expected[index], batches[index], size)
    checks = []
    for metric, found in scores.items():
        value, least = round(float(np.mean(found[:count])), 6), row.accuracy[metric.name]
        checks.append(AccuracyCheck(metric=metric.name, value=value, least=least, samples=count))
    return checks


def with_limits_judged(
    case: Case, failure: Failure | None, checks: list[AccuracyCheck]
) -> Failure | None:
    """Return the test's failure, with each limit that was missed.

    A list that expects wrong output excuses its accuracy too. No other excuse may hide a limit.
    """
    by_name = {metric.name: metric for metric in ACCURACY}
    under = {by_name[check.metric]: check for check in checks if not check.passes}
    if not under:
        return failure
    lines = []
    for metric, check in under.items():
        value, least = (wording.figure_text(metric, x) for x in (check.value, check.least))
        samples = wording.counted(check.samples, "sample")
        lines.append(f"{metric.title}: {value} on {samples}; the limit is {least}")
    if failure:
        is_wrong = failure.kind is FailureKind.WRONG_OUTPUT and not case.lone_witness
        if is_wrong or list_for(failure) is None:
            return failure.model_copy(update={"details": "\n".join([*lines, failure.details])})
        lines += [f"It also failed at {failure.stage}: {failure.cause}", failure.details]
    cause = f"under the limit for {' and '.join(metric.label for metric in under)}"
    details = "\n".join(lines)
    return Failure(stage=Stage.COMPARE, kind=FailureKind.GOLDEN, cause=cause, details=details)


def _refuse_blank_outputs(outputs: Sequence[Tensor], size: int) -> None:
    """Values that are not finite on both sides are left out, so these would agree in full."""
    for index, values in enumerate(outputs):
        items = values if values.shape[:1] == (size,) else [values]
        for number, item in enumerate(items, index * size + 1):
            if not np.isfinite(item).any():
                raise BadFileError(f"the float model gives no finite value for sample {number}")


def _run_samples(
    job: Job,
    invocation: Invocation,
    run: _Run,
    batches: Sequence[Sample],
    float_results: Sequence[Tensor],
) -> Iterator[Tensor]:
    """Yield the first output for each batch. The record gets one step for all the runs."""
    assert job.case.row is not None
    requests, first_step = list(job.requests), len(job.steps)
    for batch, expected in zip(batches, float_results, strict=True):
        arguments = tuple(Argument(one.name, batch[one.name]) for one in invocation.arguments)
        references = invocation.references
        if not (references and references[0]):
            references = _first_output(job, expected)
        actual = run(replace(invocation, arguments=arguments, references=references))[0]
        if actual is None or actual.shape != expected.shape:
            job.enter(Stage.COMPARE)
            kind = FailureKind.CASE if job.case.row.float_model else FailureKind.WRONG_OUTPUT
            raise job.fail(kind, "wrong shape", f"the float model gives {list(expected.shape)}")
        yield actual
    job.requests = requests  # A reproducer repeats the test's own call.
    seconds = sum(step.seconds for step in job.steps[first_step:])
    job.steps[first_step:] = [Step(stage=Stage.RUN, name="run the samples", seconds=seconds)]


def _first_output(job: Job, expected: Tensor) -> tuple[Reference | None, ...]:
    """A back end returns only the outputs that have a reference."""
    first, *others = graph_names(job.files.locate(str(job.case.onnx)), job.files).outputs
    reference = Reference(first, expected.shape, expected.dtype, expected, Tolerance())
    return reference, *(None for _ in others)


def _scores(
    metric: Metric, actual: Tensor, expected: Tensor, batch: Sample, size: int
) -> list[float]:
    """Return a score for each item of the batch. An output without that axis has one for all."""
    if expected.ndim < 2 or len(expected) != size:
        actual, expected = actual.reshape(1, *actual.shape), expected.reshape(1, *expected.shape)
    shape = expected.shape[1:]
    if metric is COSINE:
        scores = agreement.cosine(actual, expected)
    elif metric is PSNR:
        scores = agreement.psnr(actual, expected)
    elif metric is NEXT_TOKEN and shape and shape[-1] > 1:
        mask = next((values for name, values in batch.items() if "mask" in name.lower()), None)
        scores = agreement.next_token(actual, expected, mask)
    else:
        k = 1 if metric is TOP_1 else 5
        # With too few classes any output would agree.
        if metric is NEXT_TOKEN or not k < max(shape, default=1) == math.prod(shape):
            raise BadFileError(f"{metric.label} does not fit an output of {list(shape)} a sample")
        scores = agreement.top_k(actual, expected, k)
    return list(np.broadcast_to(scores, size))
