"""The process that makes the references of an ONNX file with no case: MODEL FOLDER CACHE.

It writes what `mlassay add` would, less the model. `cases/bare_onnx.py` starts it. For a row of a
model list, a fourth argument is its `InputChoice` as JSON.
"""

import json
import sys
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlassay.adding.add import build_case
from mlassay.adding.inputs import choose_inputs
from mlassay.adding.onnx_model import OnnxFile
from mlassay.adding.request import AddRequest, UserData
from mlassay.cases.bare_onnx import UNCHECKABLE, WHY_UNCHECKED_FILE, InputChoice
from mlassay.cases.builder import CaseBuilder
from mlassay.cases.calibration import in_batches, sample_files
from mlassay.errors import MlassayError, UnfitError
from mlassay.numerics.element_types import DTYPES, is_integer
from mlassay.references.evaluator import EvaluationError
from mlassay.storage.cache import Cache

_USUAL_SIZE = 32
"""Of a dynamic dimension other than the batch. An image of it survives five halvings."""
_POSITIVE = 0.1, 1.0
_REASON_WIDTH = 300


def _usual_request(model: OnnxFile) -> AddRequest:
    sizes: dict[str, tuple[int, ...]] = {}
    for declared in model.inputs.values():
        for axis, size in enumerate(declared.dimensions):
            if isinstance(size, str):
                sizes.setdefault(size, (_USUAL_SIZE if axis else 1,))
    return AddRequest(sizes=sizes)


def _request_of_row(model: OnnxFile, choice: InputChoice) -> AddRequest:
    """No size is made up, since a rate means nothing without its sizes."""
    data, sizes = UserData(), dict(choice.sizes)
    if choice.samples:
        batches, _ = in_batches(sample_files(choice.samples), list(model.inputs), choice.batch)
        data = UserData(dict(batches[0].items()))
    has_batch = False
    for name, declared in model.inputs.items():
        for axis, size in enumerate(declared.dimensions):
            if isinstance(size, int):
                has_batch |= axis == 0 and size == choice.batch
            elif size in choice.sizes or f"{name}:{axis}" in choice.sizes:
                continue
            elif axis == 0 or "batch" in size.lower():
                sizes[size], has_batch = choice.batch, True
            elif name in choice.shapes and not choice.samples:
                sizes.setdefault(size, choice.shapes[name][axis])
            elif not choice.samples:
                raise UnfitError(f"no size is set for '{size}'; add {size}=SIZE to 'dimensions'")
    if not has_batch and not (choice.batch == 1 and model.has_dynamic_inputs):
        inputs = ", ".join(f"'{name}' is {declared}" for name, declared in model.inputs.items())
        raise UnfitError(f"the model takes no batch of {choice.batch}: {inputs}")
    return AddRequest([data], sizes={name: (size,) for name, size in sizes.items()})


def seeded_case(model: OnnxFile, request: AddRequest) -> CaseBuilder:
    """Try the usual inputs and then, as a logarithm or a root needs, positive ones."""
    try:
        return _case_for(model, request)
    except (UnfitError, EvaluationError):
        floats = [name for name, one in model.inputs.items() if not is_integer(DTYPES[one.dtype])]
        with suppress(UnfitError, EvaluationError):
            return _case_for(model, replace(request, ranges=dict.fromkeys(floats, _POSITIVE)))
        raise


def _case_for(model: OnnxFile, request: AddRequest) -> CaseBuilder:
    case = build_case(model, request, model.report)
    for output in case.document.outputs:
        # An input is then a shape or an axis, and a compiler may rely on what the model declares.
        if not (declared := model.outputs[output.name]).accepts(output.type):
            raise UnfitError(
                f"seeded inputs make '{output.name}' {output.type}, where it is declared {declared}"
            )
    return case


def _case_of_row(model: OnnxFile, choice: InputChoice) -> CaseBuilder:
    """A model that can get no references is still run, and so can be timed."""
    request = _request_of_row(model, choice)
    (test,) = choose_inputs(model, request)
    try:
        return seeded_case(model, request)
    except (UnfitError, EvaluationError) as error:
        case = model.case.copy()
        case.set_inputs(test.inputs)
        case.files[WHY_UNCHECKED_FILE] = _reason(error, model.origin).encode()
        return case


def _reason(error: Exception, source: str) -> str:
    """Without the model's name, so that a summary can group the reasons."""
    return textwrap.shorten(str(error).replace(source, "the model"), _REASON_WIDTH)


def main(source: str, folder: str, cache: str, choice: str = "") -> int:
    try:
        model = OnnxFile(source, Cache(Path(cache)), lambda _line: None)
        if choice:
            case = _case_of_row(model, InputChoice(**json.loads(choice)))
        else:
            case = seeded_case(model, _usual_request(model))
    except (UnfitError, EvaluationError) as error:
        if choice:  # The row is to be mended.
            raise
        print(_reason(error, source))
        return UNCHECKABLE
    if "://" not in source:
        for name in model.case.files:
            del case.files[name]
    case.write(Path(folder))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except MlassayError as error:
        sys.exit(str(error))
