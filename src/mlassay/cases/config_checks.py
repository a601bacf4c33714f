"""Tolerances that depend on a config, and so are derived when a test is prepared, and cached.

Only the bounds are derived anew. The values that a result is held against stay the case's own.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlassay.cases.builder import CaseBuilder, evaluator_of, read_case
from mlassay.cases.calibration import Sample
from mlassay.cases.case import Case, FileFinder, Invocation
from mlassay.cases.stored_outputs import files_of, store_output
from mlassay.cases.suite import Suite
from mlassay.cases.values import load_reference
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import Tensor, to_bytes
from mlassay.references.precisions import QUANTIZED
from mlassay.references.proof import UselessCheckError, refuse_useless_checks
from mlassay.references.tolerances import UnstableError
from mlassay.storage.cache import code_digest

_REFUSAL_FILE = "refusal.txt"


def with_checks_at(
    precision: str, samples: Sequence[Sample], invocation: Invocation, files: FileFinder
) -> Invocation:
    """Return the invocation with tolerances for this precision and these calibration samples.

    A tolerance that was written by hand stays. All stay if the new ones would miss a gross fault.
    A case with none for this precision takes even such weak ones, and then runs unchecked.
    """
    has_none = files.case.derives_tolerances(precision)
    derived = [one for one in invocation.references if one and (has_none or one.tolerance.basis)]
    if not derived:
        return invocation
    folder = _stored_checks(precision, samples, invocation, derived, files)
    if (folder / _REFUSAL_FILE).exists():
        why = (folder / _REFUSAL_FILE).read_text()
        if has_none:
            warnings = (*invocation.warnings, f"nothing is compared, since in {precision} {why}")
            return replace(invocation, references=(), warnings=warnings)
        warning = f"the case's own tolerance is used, since with this config's {precision} {why}"
        return replace(invocation, warnings=(*invocation.warnings, warning))
    stored = FileFinder(Case(Suite(folder), folder, folder), files.cache)
    key = _judged_as(files.case, precision)
    checks = {spec.name: load_reference(spec, key, stored) for spec in read_case(folder).outputs}
    references = list(invocation.references)
    for index, own in enumerate(references):
        if own and own.name in checks:
            references[index] = _with_bounds_of(checks[own.name], own)
    return replace(invocation, references=tuple(references))


def _stored_checks(
    precision: str,
    samples: Sequence[Sample],
    invocation: Invocation,
    references: Sequence[Reference],
    files: FileFinder,
) -> Path:
    """Return a folder in the cache with the checks as a case stores them, or else why not."""
    case, judged_as = files.case, _judged_as(files.case, precision)
    inputs = {arg.name: arg.value for arg in invocation.arguments if not isinstance(arg.value, str)}

    def build(folder: Path) -> None:
        from mlassay.cases.onnx_model import graph_names
        from mlassay.references.onnx_checks import Simulator, refuse_weak_checks

        files.report(f"deriving the tolerance for {precision}")
        names = graph_names(files.locate(str(case.onnx)), files).inputs
        own, *others = ([values[name] for name in names] for values in (inputs, *samples))
        try:
            simulator = Simulator(evaluator_of(files, own), case.precision)
            checks = simulator.checks_at(precision, others)
            if case.derives_tolerances(precision):
                refuse_useless_checks(checks, judged_as, "the model")
            else:
                refuse_weak_checks(checks, judged_as)
        except (UnstableError, UselessCheckError) as error:
            (folder / _REFUSAL_FILE).write_text(str(error))
            return
        outputs = []
        for index, reference in enumerate(references):
            check = {judged_as: checks[reference.name]}
            outputs.append(store_output(check, f"output_{index}", reference.sample_step))
        specs = [output.spec for output in outputs]
        CaseBuilder(files_of(outputs), onnx=case.onnx, outputs=specs).write(folder)

    key = [
        case.onnx_model(files).digest,
        [case.precision, precision, case.derives_tolerances(precision)],
        code_digest("references", "numerics"),
        [list(map(_digest, values.values())) for values in (inputs, *samples)],
        [(reference.name, reference.sample_step) for reference in references],
    ]
    return files.cache.entry("checks", key, build).folder


def _judged_as(case: Case, precision: str) -> str:
    """A quantized model still runs in int8, to whatever its floats are lowered."""
    return "int8" if case.precision == QUANTIZED else precision


def _with_bounds_of(check: Reference, own: Reference) -> Reference:
    blocks = own.blocks and check.blocks and replace(own.blocks, bounds=check.blocks.bounds)
    return replace(
        own, tolerance=check.tolerance, tightening=check.tightening, ties=check.ties, blocks=blocks
    )


def _digest(values: Tensor) -> str:
    return hashlib.sha256(to_bytes(values)).hexdigest()
