"""Writing a piece of an MLIR model as a case that holds only the weights that it reads."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from iree.runtime import ParameterIndex

from mlassay.cases.builder import write_case
from mlassay.cases.case import Case, Invocation, Weights
from mlassay.cases.case_file import CaseFile, InputSpec, SeededInput, WeightFile
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.stored_outputs import files_of, npy_bytes, store_checks
from mlassay.cases.suite import Suite
from mlassay.errors import UnfitError
from mlassay.graphs.mlir_graph import PARAMETER, tensor_type
from mlassay.numerics.element_types import DTYPES, Tensor, byte_count, type_name
from mlassay.numerics.tensor_type import TensorType

SOURCE_FILE = "model.mlir"


def write(
    folder: Path,
    document: CaseFile,
    source: str,
    linked: Sequence[Path],
    inputs: Sequence[Tensor | TensorType],
    invocation: Invocation,
) -> Case:
    """Complete the document. An input that is only a type, as after a compile, becomes zeros."""
    folder.mkdir(parents=True, exist_ok=True)
    modules = [f"linked_{index}{path.suffix}" for index, path in enumerate(linked)]
    for path, name in zip(linked, modules, strict=True):
        shutil.copyfile(path, folder / name)
    texts = [source, *(path.read_text(errors="replace") for path in linked)]
    weight_files = {}
    for scope, sizes in _sizes_by_scope("\n".join(texts)).items():
        weight_files[scope] = WeightFile(file=f"{scope.replace('/', '_') or 'weights'}.irpa")
        given = [weights for weights in invocation.weights if weights.scope == scope]
        _write_archive(folder / weight_files[scope].file, sizes, given)
    files = {SOURCE_FILE: source.encode()}
    specs = [_input(f"input_{index}", value, files) for index, value in enumerate(inputs)]
    checks = {check.name: check for check in invocation.references if check}
    stored = store_checks({document.precision: checks})
    stated = {
        "modules": (*modules, SOURCE_FILE),
        "inputs": tuple(specs),
        "outputs": tuple(output.spec for output in stored),
        "weight_files": weight_files,
    }
    write_case(folder, document.model_copy(update=stated), files | files_of(stored))
    return read_case_folder(folder, Suite(folder))[0]


def _input(name: str, value: Tensor | TensorType, files: dict[str, bytes]) -> InputSpec:
    if isinstance(value, TensorType):
        shape = value.sized(1)
        return InputSpec(name=name, shape=shape, dtype=value.dtype, seeded=SeededInput(spread=0))
    files[file := f"{name}.npy"] = npy_bytes(value)
    return InputSpec(name=name, shape=value.shape, dtype=type_name(value.dtype), file=file)


def _sizes_by_scope(source: str) -> dict[str, dict[str, int]]:
    """Return the bytes of each parameter that the source names."""
    scopes: dict[str, dict[str, int]] = defaultdict(dict)
    for scope, name, text in PARAMETER.findall(source):
        if not (declared := tensor_type(text)):
            raise UnfitError(f"the weight '{name}' is of a type that a case cannot hold: {text}")
        shape = declared.sized(0)
        scopes[scope][name] = byte_count(shape, DTYPES[declared.dtype])
    return scopes


def _write_archive(path: Path, sizes: Mapping[str, int], weights: Sequence[Weights]) -> None:
    """A weight that is in no file, as after a compile, is stored as a splat of zeros."""
    whole, part = ParameterIndex(), ParameterIndex()
    for source in (each.source for each in weights):
        if isinstance(source, Path):
            whole.load(str(source))
    entries = dict(whole.items())
    for name, size in sizes.items():
        entry = entries.get(name)
        if entry and entry.is_file:
            part.add_buffer(name, bytes(entry.file_view))
        else:
            part.add_splat(name, entry.splat_pattern if entry else b"\0", size)
    part.create_archive_file(str(path))
    path.chmod(0o644)  # IREE makes it unreadable to other users.
