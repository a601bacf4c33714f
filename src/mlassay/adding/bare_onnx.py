"""The process that makes the references of an ONNX file with no case: MODEL FOLDER CACHE.

It writes what `mlassay add` would, less the model. `cases/bare_onnx.py` starts it.
"""

import sys
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlassay.adding.add import build_case
from mlassay.adding.onnx_model import OnnxFile
from mlassay.adding.request import AddRequest
from mlassay.cases.bare_onnx import UNCHECKABLE
from mlassay.cases.builder import CaseBuilder
from mlassay.errors import MlassayError, UnfitError
from mlassay.numerics.element_types import DTYPES, is_integer
from mlassay.references.evaluator import EvaluationError
from mlassay.storage.cache import Cache

_USUAL_SIZE = 32
"""Of a dynamic dimension other than the batch. An image of it survives five halvings."""
_POSITIVE = 0.1, 1.0
_REASON_WIDTH = 300


def seeded_case(model: OnnxFile) -> CaseBuilder:
    """Try the usual inputs and then, as a logarithm or a root needs, positive ones."""
    sizes: dict[str, tuple[int, ...]] = {}
    for declared in model.inputs.values():
        for axis, size in enumerate(declared.dimensions):
            if isinstance(size, str):
                sizes.setdefault(size, (_USUAL_SIZE if axis else 1,))
    request = AddRequest(sizes=sizes)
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


def main(source: str, folder: str, cache: str) -> int:
    try:
        model = OnnxFile(source, Cache(Path(cache)), lambda _line: None)
        case = seeded_case(model)
    except (UnfitError, EvaluationError) as error:
        # Without the model's name, so that a summary can group the reasons.
        print(textwrap.shorten(str(error).replace(source, "the model"), _REASON_WIDTH))
        return UNCHECKABLE
    for name in model.case.files:
        del case.files[name]
    case.write(Path(folder))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except MlassayError as error:
        sys.exit(str(error))
