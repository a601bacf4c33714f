"""The steps of `mlassay add`. Nothing is written until all the references exist."""

import os
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlassay.adding.inputs import choose_inputs, fixes_shapes
from mlassay.adding.layer_lists import add_layers
from mlassay.adding.miopen import is_text_file
from mlassay.adding.model import InputSet, UserModel
from mlassay.adding.request import AddRequest, with_zoo_data
from mlassay.cases.builder import CaseBuilder, read_case
from mlassay.cases.case_file import CASE_FILE, InputSpec, OutputSpec
from mlassay.cases.suite import MLIR_SUFFIXES
from mlassay.cases.values import made_input
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.tensor_type import TensorType
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

_REPOSITORY = re.compile(r"hf://[^/]+/[^/]+/?")


def add_model(
    source: Any, folder: Path, request: AddRequest, cache: Cache, report: Report
) -> list[str]:
    """Make a path, an address or a PyTorch module the case in `folder`. Return any warnings."""
    is_file = isinstance(source, str | os.PathLike)
    if is_file and (request.layers or is_text_file(os.fspath(source))):
        add_layers(os.fspath(source), folder, request, cache, report)
        return []
    if request.layers:
        raise UnfitError("add the module as a case first, and then list that case's layers")
    if not request.force:
        _refuse_to_replace(folder, [CASE_FILE])
    if isinstance(source, str | os.PathLike):
        source, request = with_zoo_data(os.fspath(source), request, report)
    model, request = _read_model(source, request, cache, report)
    case = build_case(model, request, report, model.most_kept)
    _write(case, folder, request.force)
    return model.warnings


def _read_model(
    source: Any, request: AddRequest, cache: Cache, report: Report
) -> tuple[UserModel, AddRequest]:
    """Each format's module is imported only here: they take seconds, and torch is optional."""
    suffix = Path(source).suffix if isinstance(source, str) else None
    is_repository = isinstance(source, str) and _REPOSITORY.fullmatch(source)
    if is_repository:
        suffix = ""
    if request.is_sequence and suffix is not None and not is_repository:
        raise UnfitError("'calls' is for a torch.nn.Module, such as a loaded program's module()")
    if suffix in MLIR_SUFFIXES:
        from mlassay.adding.mlir_model import MlirFile

        if request.trusted:
            raise UnfitError("--trust is not for MLIR, whose expected outputs are taken as given")
        return MlirFile(source, request, cache, report), request
    if request.function or request.reference_config or request.parameters:
        raise UnfitError("--function, --parameters and --reference-config are for MLIR files")
    if suffix in (".pt", ".pth"):
        raise UnfitError(f"{source} holds no graph; save one with torch.export.save, as .pt2")
    if suffix not in (None, ".pt2") and not is_repository:
        from mlassay.adding.onnx_model import OnnxFile

        return OnnxFile(source, cache, report), request
    needed = ["torch", "iree.turbine", "onnxscript"] + ["transformers"] * bool(is_repository)
    if missing := [name for name in needed if not find_spec(name)]:
        raise UnfitError(f"a PyTorch model needs {', '.join(missing)}: install mlassay[export]")
    if is_repository:
        from mlassay.adding.hub_model import read_repository

        return read_repository(source, request, cache, report)
    from mlassay.adding.torch_reading import read_module, read_program

    if suffix == ".pt2":
        return read_program(source, report), request
    return read_module(source, request, report)


def build_case(
    model: UserModel, request: AddRequest, report: Report, most_kept: int | None = None
) -> CaseBuilder:
    """Give the model its tests. Of an output larger than `most_kept`, a sample is stored."""
    tests = choose_inputs(model, request)
    is_fixed, is_only = fixes_shapes(model, request), len(tests) == 1
    case = model.case.copy(dynamic_shapes=is_fixed)
    for test in tests:
        _report_inputs(test, report)
        checks = model.checks(test, request.trusted)
        if is_only and (is_fixed or not model.has_dynamic_inputs):
            case.keys["batch_size"] = test.batch_size
            case.set_inputs(test.inputs)
            outputs = case.set_outputs(checks, most_kept)
        else:  # Only a data set can leave the model's dimensions dynamic.
            outputs = case.add_data_set(
                test.name, test.batch_size, test.inputs, checks, most_kept, is_only=is_only
            )
        _report_outputs(outputs, report)
    return case


def _write(case: CaseBuilder, folder: Path, force: bool) -> None:
    needed, old_files = set(case.files), _written_earlier(folder)
    for name, content in list(case.files.items()):
        target = folder / name
        if isinstance(content, Path) and target.exists() and content.samefile(target):
            del case.files[name]  # The model already lies in the case's folder.
    case.keys["written_files"] = sorted({*case.files, *(needed & old_files)})
    if not force:
        _refuse_to_replace(folder, case.files)
    case.write(folder)
    for name in old_files - needed:
        path = folder / name
        if path.is_file() and path.parent.resolve().is_relative_to(folder.resolve()):
            path.unlink()


def _written_earlier(folder: Path) -> set[str]:
    """Any other file may be the user's only copy, even if the old case reads it."""
    try:
        return set(read_case(folder).written_files)
    except BadFileError:
        return set()


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        path = folder / name
        if path.exists():
            raise UnfitError(f"{path} exists; give each case a folder of its own, or add --force")


def _report_inputs(test: InputSet, report: Report) -> None:
    for name, item in test.inputs.items():
        if not isinstance(item, InputSpec):
            origin = "as given" if name in test.given else "seeded over all its finite values"
            report(f"input {name}: {TensorType.of(item)}, {origin}")
            continue
        values, origin = made_input(item), "seeded" if item.seeded else "fixed"
        if values.size:
            origin += f" from {values.min().item():.6g} to {values.max().item():.6g}"
        report(f"input {name}: {item.type}, {origin}")


def _report_outputs(outputs: Sequence[OutputSpec], report: Report) -> None:
    for spec in outputs:
        checks = f"tolerances for {', '.join(spec.tolerances)}" if spec.tolerances else "exact"
        report(f"output {spec.name}: {spec.type}, {checks}")
        report(f"  reference: {spec.source}")
        for precision, tolerance in spec.tolerances.items():
            for note in tolerance.unchecked:
                report(f"  unchecked in {precision}: {note}")
