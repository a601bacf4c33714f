"""Reading what a case runs with and what it must give: inputs, weights and references."""

import math
from collections.abc import Sequence

import numpy as np

from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, describe, is_integer
from mlassay.numerics.seeded import seeded_tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.spec.case import Argument, Invocation, Weights
from mlassay.spec.case_file import CaseFile, InputSpec, OutputSpec, WeightsSpec
from mlassay.spec.file_finder import FileFinder
from mlassay.spec.flag_file import Flag, read_flag_file, read_invocation
from mlassay.spec.onnx_model import onnx_model
from mlassay.spec.tensor_files import read_tensor
from mlassay.spec.weights import UNPINNED, scope_weights
from mlassay.system.errors import BadFileError, OptionalFileError


def load_invocation(
    files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
) -> Invocation:
    """Read the case's data, making or downloading what the cache lacks.

    `config_flags` come before a flag file's own. `precision` replaces the case's own in the
    choice of tolerances, for a config that quantizes.
    """
    case, document = files.case, files.case.document
    if document is None:
        own = read_flag_file(files.locate(str(case.flag_file)))
        return read_invocation([*config_flags, *own], files.locate)
    kinds = {str(kind): spec for kind, spec in document.weights.items()}
    spec = kinds.get(case.variant, WeightsSpec(outputs=document.outputs))
    if case.variant == "real_weights" and not spec.outputs:
        raise OptionalFileError(UNPINNED)
    inputs = document.inputs if spec.inputs is None else spec.inputs
    return Invocation(
        function=document.function,
        arguments=tuple(Argument(item.name, load_input(item, files)) for item in inputs),
        references=tuple(
            load_reference(output, precision or document.precision, files)
            for output in spec.outputs
        ),
        weights=_weights(document, files),
    )


def made_input(spec: InputSpec) -> Tensor:
    """Return an input that is seeded or written out, and so needs no file."""
    dtype = DTYPES[spec.dtype]
    if seeded := spec.seeded:
        return seeded_tensor(
            seeded.seed, spec.name, spec.shape, dtype, seeded.center, seeded.spread
        )
    return np.array(spec.values).astype(dtype).reshape(spec.shape)


def load_input(spec: InputSpec, files: FileFinder) -> Tensor:
    if spec.file is None:
        return made_input(spec)
    dtype, path = DTYPES[spec.dtype], files.locate(spec.file)
    tensor = read_tensor(path, spec.file, spec.shape, dtype)
    if (tensor.shape, tensor.dtype) != (spec.shape, dtype):
        held, declared = describe(tensor.shape, tensor.dtype), describe(spec.shape, dtype)
        raise BadFileError(f"{path} holds {held}, but the input '{spec.name}' is {declared}")
    return tensor


def load_reference(spec: OutputSpec, precision: str, files: FileFinder) -> Reference:
    dtype, path = DTYPES[spec.dtype], files.locate(spec.file)
    sampled = (math.ceil(math.prod(spec.shape) / spec.sample_step),)
    shape = spec.shape if spec.sample_step == 1 else sampled
    values = read_tensor(path, spec.file, shape, dtype)
    if values.shape != shape or is_integer(values.dtype) != is_integer(dtype):
        held, declared = describe(values.shape, values.dtype), describe(shape, dtype)
        raise BadFileError(f"{path} holds {held}, but the output '{spec.name}' needs {declared}")
    if not is_integer(dtype) and precision not in spec.tolerances:
        raise BadFileError(f"{files.case.file}: '{spec.name}' has no tolerance for {precision}")
    tolerance = spec.tolerances.get(precision, Tolerance())
    return Reference(spec.name, spec.shape, dtype, values, tolerance, spec.sample_step)


def _weights(document: CaseFile, files: FileFinder) -> tuple[Weights, ...]:
    if document.modules:
        return tuple(scope_weights(scope, files) for scope in document.parameters)
    weights = onnx_model(files).weights
    return (weights,) if weights else ()
