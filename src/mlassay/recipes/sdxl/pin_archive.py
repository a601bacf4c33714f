"""Pinning a user's own .irpa archives and expected outputs. Needs no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from mlassay.cases.builder import CaseBuilder, copy_case, recorded_path
from mlassay.cases.case_file import (
    CASE_FILE,
    InputSpec,
    OutputSpec,
    ParameterManifest,
    TensorEntry,
    WeightsSource,
)
from mlassay.cases.stored_outputs import StoredOutput, npy_bytes
from mlassay.config.reading import read_document
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, byte_count, describe, is_integer
from mlassay.numerics.tensor_files import read_tensor
from mlassay.recipes.sdxl.references import store_output
from mlassay.recipes.selection import bundled_suite, select
from mlassay.references.tolerances import two_digits
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

Spec = TypeVar("Spec", bound=TensorEntry)


def pin_archives(
    suite: Path,
    asked: Sequence[str],
    archives: Mapping[str, Path],
    expected: Sequence[Path],
    inputs: Sequence[Path],
    cache: Cache,
    report: Report,
) -> None:
    """`inputs` are those that gave the expected outputs; with none, they were the case's own."""
    bundled = bundled_suite()
    case_files = sorted(bundled.glob(f"*/*/{CASE_FILE}"))
    names = select(asked, (file.parent.relative_to(bundled).as_posix() for file in case_files))
    if len(names) != 1:
        raise UnfitError("--archive pins one case at a time: name it, as in full/unet")
    copy_case(names[0], bundled, suite)
    folder = suite / names[0]
    case = CaseBuilder.editing(folder)
    document = case.document
    if archives.keys() != document.parameters.keys():
        needed = " ".join(f"--archive {scope}=FILE" for scope in document.parameters)
        raise UnfitError(f"{folder} needs exactly {needed}")
    seeded = document.weights["seeded"].outputs
    outputs = [
        _output(folder, spec, path) for spec, path in _paired(seeded, expected, "--expected")
    ]
    given = _paired(document.inputs, inputs, "--input") if inputs else []
    own_inputs = [_input(case, spec, path) for spec, path in given]
    sources = {}
    for scope, path in archives.items():
        _check_archive(path, read_document(folder / document.parameters[scope], ParameterManifest))
        files = {path.name: cache.file_digest(path)}
        sources[scope] = WeightsSource(archive=recorded_path(path, folder), files=files)
    case.set_weights("real_weights", outputs, sources, own_inputs)
    case.write(folder)
    report(f"pinned real weights in {folder}")


def _paired(specs: Sequence[Spec], paths: Sequence[Path], option: str) -> list[tuple[Spec, Path]]:
    if len(paths) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise UnfitError(f"give {option} once for each of {names}, in that order")
    return list(zip(specs, paths, strict=True))


def _read(spec: TensorEntry, path: Path) -> Tensor:
    dtype = DTYPES[spec.dtype]
    if not path.is_file():
        raise BadFileError(f"{path} is not a file")
    values = read_tensor(path, path.name, spec.shape, dtype)
    if values.shape != spec.shape or values.dtype.kind not in ("iu" if is_integer(dtype) else "f"):
        held, needed = describe(values.shape, values.dtype), describe(spec.shape, dtype)
        raise BadFileError(f"{path} holds {held}, but '{spec.name}' is {needed}")
    with np.errstate(over="ignore"):
        if not np.isfinite(values.astype(dtype)).all():
            raise BadFileError(f"{path} holds values that are not finite in {spec.dtype}")
    return values


def _input(case: CaseBuilder, spec: InputSpec, path: Path) -> InputSpec:
    file = f"real_weights.input.{spec.name}.npy"
    case.files[file] = npy_bytes(_read(spec, path).astype(DTYPES[spec.dtype]))
    return InputSpec(name=spec.name, shape=spec.shape, dtype=spec.dtype, file=file)


def _output(folder: Path, seeded: OutputSpec, path: Path) -> StoredOutput:
    """PyTorch never sees these weights, so the seeded tolerance is scaled to the output."""
    values, tolerance = _read(seeded, path), seeded.tolerances[seeded.dtype]
    scale = _magnitude(values) / _magnitude(np.load(folder / seeded.file))
    basis = (
        f"That of the seeded weights, with atol times {scale:.3g}, the ratio of the two outputs' "
        "largest magnitudes. The reference was supplied, not computed by mlassay."
    )
    scaled = tolerance.model_copy(
        update={"atol": two_digits(tolerance.atol * scale), "basis": basis}
    )
    check = Reference(seeded.name, seeded.shape, DTYPES[seeded.dtype], values, scaled)
    return store_output(str(folder), "real_weights", {seeded.dtype: check})


def _magnitude(values: Tensor) -> float:
    return float(np.abs(values).max())


def _check_archive(path: Path, manifest: ParameterManifest) -> None:
    from iree.runtime import ParameterIndex

    if not path.is_file():
        raise BadFileError(f"{path} is not a file")
    index = ParameterIndex()
    try:
        index.load(str(path))
    except (ValueError, RuntimeError, IndexError) as error:
        raise BadFileError(f"{path} is not a parameter archive: {error}") from error
    lengths = {key: entry.length for key, entry in index.items()}
    for parameter in manifest.parameters:
        if parameter.name not in lengths:
            raise BadFileError(
                f"{path} has no parameter '{parameter.name}'; its names must be the keys of the "
                "diffusers checkpoint"
            )
        dtype = DTYPES[parameter.dtype]
        if lengths[parameter.name] != (needed := byte_count(parameter.shape, dtype)):
            raise BadFileError(
                f"{path}: '{parameter.name}' has {lengths[parameter.name]:,} bytes, but "
                f"{describe(parameter.shape, dtype)} takes {needed:,}"
            )
