"""Making a user's model a case. Nothing is written until all its references exist."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlassay.adding.inputs import InputChoices, UserData, choose_samples, stored_inputs
from mlassay.adding.model import Model, Sample
from mlassay.cases.builder import write_case
from mlassay.cases.case_file import CASE_FILE, Batch, CaseFile, DataSet
from mlassay.cases.stored_outputs import StoredOutput, files_of, store_checks
from mlassay.cases.suite import MLIR_SUFFIXES
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.element_types import DTYPES, describe
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

_ZOO_DATA = "test_data_set_*"


@dataclass(frozen=True)
class Request:
    """The options of `mlassay add`, and the keywords of `mlassay.add`."""

    choices: InputChoices = field(default_factory=InputChoices)
    dynamic: bool = False
    """Keep an ONNX model's dimensions dynamic, also where they could be batch sizes."""
    trusted: str | None = None
    function: str | None = None
    reference_config: str | None = None
    force: bool = False


def add_model(source: Any, folder: Path, request: Request, cache: Cache, report: Report) -> None:
    """`source` is a path, an address or a PyTorch module."""
    if not request.force:
        _refuse_to_replace(folder, [CASE_FILE])
    if isinstance(source, str | os.PathLike):
        source, request = _with_zoo_data(os.fspath(source), request, report)
    model, request = _read_model(source, request, cache, report)
    document, files = build_case(model, request, report)
    files = {name: held for name, held in files.items() if not _is_there(held, folder / name)}
    if not request.force:
        _refuse_to_replace(folder, list(files))
    write_case(folder, document, files)


def build_case(
    model: Model, request: Request, report: Report, most_kept: int | None = None
) -> tuple[CaseFile, dict[str, bytes | Path]]:
    """Return the `case.json` and the other files. Larger outputs than `most_kept` are sampled."""
    samples, batch_sizes = choose_samples(model, request.choices), request.choices.batch_sizes
    # Only an ONNX model can be fixed to a size.
    fixable = model.document.dynamic_shapes and not request.dynamic
    fixed = batch_sizes is not None and (fixable or not model.has_dynamic_inputs)
    # The dimension that varies may be another than the batch, such as a sequence's length.
    by_batch = batch_sizes in ((), tuple(sample.batch_size for sample in samples))
    if fixable and batch_sizes and by_batch:
        samples = [replace(sample, name=f"batch_{sample.batch_size}") for sample in samples]
    files, data_sets = dict(model.files), []
    for sample in samples:
        prefix = f"{sample.name}." if len(samples) > 1 else ""
        _report_inputs(sample, report)
        outputs = store_checks(model.checks(sample, request.trusted), prefix, most_kept)
        _report_outputs(outputs, report)
        inputs, input_files = stored_inputs(sample, prefix)
        files |= input_files | files_of(outputs)
        specs = [output.spec for output in outputs]
        data_sets.append(
            DataSet(name=sample.name, batch_size=sample.batch_size, inputs=inputs, outputs=specs)
        )
    if not (fixed and by_batch):
        data: dict[str, Any] = {"data_sets": tuple(data_sets), "dynamic_shapes": fixed and fixable}
    else:
        first, *others = (
            Batch(batch_size=one.batch_size, inputs=one.inputs, outputs=one.outputs)
            for one in data_sets
        )
        data = dict(first) | {"batches": tuple(others)}
    return model.document.model_copy(update=data), files


def _read_model(
    source: Any, request: Request, cache: Cache, report: Report
) -> tuple[Model, Request]:
    """Each format's module is imported only here: they take seconds, and torch is optional."""
    suffix = Path(source).suffix if isinstance(source, str) else None
    if suffix in MLIR_SUFFIXES:
        from mlassay.adding.mlir_model import MlirFile

        if request.trusted:
            raise UnfitError("--trust is not for MLIR, whose expected outputs are taken as given")
        config = request.reference_config
        return MlirFile(source, request.function, config, cache, report), request
    if request.function or request.reference_config:
        raise UnfitError("--function and --reference-config are for MLIR files")
    if suffix in (".pt", ".pth"):
        raise UnfitError(f"{source} holds no graph; save one with torch.export.save, as .pt2")
    if suffix not in (None, ".pt2"):
        from mlassay.adding.onnx_model import OnnxFile

        return OnnxFile(source, cache, report), request
    if missing := [name for name in ("torch", "iree.turbine", "onnxscript") if not find_spec(name)]:
        raise UnfitError(f"a PyTorch model needs {', '.join(missing)}: install mlassay[export]")
    from mlassay.adding.torch_model import read_torch_model

    model, choices = read_torch_model(source, request.choices, report)
    return model, replace(request, choices=choices)


def _with_zoo_data(source: str, request: Request, report: Report) -> tuple[str, Request]:
    """Take a folder as ONNX's Model Zoo lays it out: one model, and `test_data_set_N` folders."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if "://" not in source and folder.suffix == ".onnx" and any(folder.parent.glob(_ZOO_DATA)):
            report(f"note: the {_ZOO_DATA} beside the model are used only if you add its folder")
        return source, request
    models = [path for path in sorted(folder.glob("*.onnx")) if not path.name.startswith(".")]
    sets = _in_number_order(path for path in folder.glob(_ZOO_DATA) if path.is_dir())
    if len(models) != 1 or not sets:
        raise BadFileError(
            f"{folder} must hold one .onnx file and {_ZOO_DATA} folders, "
            f"but has {len(models)} and {len(sets)}"
        )
    if any(data.inputs or data.expected for data in request.choices.data):
        raise UnfitError(f"{folder} has its own data; to give other data, add {models[0]}")
    data = [
        UserData(_numbered(path, "input"), _numbered(path, "output"), path.name) for path in sets
    ]
    return str(models[0]), replace(request, choices=replace(request.choices, data=data))


def _in_number_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def _numbered(folder: Path, what: str) -> dict[str | int, Path]:
    found: dict[str | int, Path] = {}
    for path in folder.iterdir():
        if named := re.fullmatch(rf"{what}_(\d+)\.pb", path.name):
            found[int(named[1])] = path
    if not found:
        raise BadFileError(f"{folder} holds no {what}_0.pb")
    return found


def _report_inputs(sample: Sample, report: Report) -> None:
    for spec, values in zip(sample.specs, sample.values, strict=True):
        origin = "as given"
        if not spec.file:
            origin = "seeded" if spec.seeded else "fixed"
        if values.size and not spec.file:
            origin += f" from {values.min().item():.6g} to {values.max().item():.6g}"
        report(f"input {spec.name}: {describe(spec.shape, values.dtype)}, {origin}")


def _report_outputs(outputs: Sequence[StoredOutput], report: Report) -> None:
    for spec in (output.spec for output in outputs):
        checks = f"tolerances for {', '.join(spec.tolerances)}" if spec.tolerances else "exact"
        report(f"output {spec.name}: {describe(spec.shape, DTYPES[spec.dtype])}, {checks}")
        report(f"  reference: {spec.source}")
        for precision, tolerance in spec.tolerances.items():
            for note in tolerance.unchecked:
                report(f"  unchecked in {precision}: {note}")


def _is_there(content: bytes | Path, path: Path) -> bool:
    return isinstance(content, Path) and path.exists() and content.samefile(path)


def _refuse_to_replace(folder: Path, names: list[str]) -> None:
    for path in (folder / name for name in names):
        if path.exists():
            raise UnfitError(f"{path} exists; give each case a folder of its own, or add --force")
