"""A case whose ONNX form is several models, which the host calls in turn, as in a denoising loop.

Each model is compiled alone, and once however often it is called. One worker process loads them
all, and hands the values from call to call with `serving.call_in_turn`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from mlassay.backends.job import Job, Program
from mlassay.backends.workers.serving import Json
from mlassay.cases.case import OnnxModel
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_outline import Outline, read_outline
from mlassay.numerics.tensor_type import TensorType
from mlassay.storage.cache import digest_of

Part = TypeVar("Part", bound=Program)


@dataclass(frozen=True)
class Linked(Generic[Part]):
    parts: list[Part]
    calls: list[Json]
    """Each has its part's index, the value for each of that model's inputs, and its results."""
    outline: Outline
    """Of the whole, which takes the case's inputs and gives the last call's results."""
    files: tuple[Path, ...]
    digests: tuple[str, ...]


def compile_calls(job: Job, compile_model: Callable[[OnnxModel], Part]) -> Linked[Part]:
    case, names = job.case, job.case.onnx_files
    models = [case.called_model(name, job.files) for name in names]
    outlines = [read_outline(model.path) for model in models]
    inputs = {item.name: item.type for item in case.input_specs}
    known: dict[str, TensorType | None] = dict(inputs)
    calls, unread = [], dict(inputs)
    # Checked before any compile, so that no stack is blamed for values that do not fit.
    for call in case.onnx_calls:
        part = names.index(call.model)
        outline, origin = outlines[part], f"{case.file}: {call.model}"
        if (len(call.inputs), len(call.outputs)) != (len(outline.inputs), len(outline.outputs)):
            raise BadFileError(
                f"{origin} takes {list(outline.inputs)} and gives {list(outline.outputs)}; "
                "its call must name one value for each"
            )
        given = dict(zip(outline.inputs, call.inputs, strict=True))
        for name, value in given.items():
            if (found := known.get(value)) is None:
                raise BadFileError(f"{origin} is given '{value}', which is not yet a tensor there")
            outline.inputs[name].require(found, name, origin)
            unread.pop(value, None)
        known.update(zip(call.outputs, outline.output_types, strict=True))
        calls.append({"part": part, "inputs": given, "outputs": call.outputs})
    if unread:
        raise BadFileError(f"{case.file}: no call reads the input '{next(iter(unread))}'")
    parts = list(map(compile_model, models))
    files: tuple[Path, ...] = ()
    digests: tuple[str, ...] = (digest_of(calls),)  # Other calls make another program.
    for program in parts:
        files, digests = files + program.files, digests + program.digests
    whole = Outline(inputs, case.onnx_calls[-1].outputs, frozenset(), ())
    return Linked(parts, calls, whole, files, digests)
