"""Making a user's ONNX model a case. Nothing is written until its references exist."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from onnx import ModelProto, TensorProto

from mlassay.export.case_folder import write_case
from mlassay.export.onnx.evaluator import draft_files, evaluator_of
from mlassay.export.onnx.outputs import derive_outputs, npy_content
from mlassay.export.onnx.own_inputs import InputChoices, choose_inputs
from mlassay.export.onnx.simulation import QUANTIZERS
from mlassay.export.onnx.tolerances import QUANTIZED
from mlassay.numerics.element_types import DTYPES, describe, type_name
from mlassay.spec.case_file import CASE_FILE, Batch, CaseFile, InputSpec, RemoteFile
from mlassay.system.cache import Cache
from mlassay.system.download import Report, download, file_name_of
from mlassay.system.errors import BadFileError, UnfitError
from mlassay.tensors import onnx_graphs
from mlassay.tensors.values import made_input


def add_model(
    source: str, folder: Path, choices: InputChoices, cache: Cache, report: Report, *, replace: bool
) -> None:
    if not replace:
        _refuse_to_replace(folder, [CASE_FILE])
    model, parts, remote = _gather(source, cache)
    name, path = next(iter(parts.items()))
    _refuse_other_than_tensors(model, path)
    chosen = choose_inputs(model.graph, choices)
    sides = [side for info in model.graph.input for side in onnx_graphs.dimensions(info)]
    shapeless = any(not info.type.tensor_type.HasField("shape") for info in model.graph.input)
    document = CaseFile(
        file_format="mlassay_case_v1",
        description=f"{name}, with references from ONNX Runtime.",
        precision=_precision(model),
        onnx=name,
        dynamic_shapes=shapeless or not all(isinstance(side, int) for side in sides),
        remote_files=remote,
    )
    files = {file: npy_content(values) for file, values in chosen.given.items()}
    batches = []
    for size, inputs in chosen.by_batch_size.items():
        for info, item in zip(model.graph.input, inputs, strict=True):
            onnx_graphs.refuse_misfit(info, item, path)
            report(f"input {item.name}: {_summary(item)}")
        values = [chosen.given[item.file] if item.file else made_input(item) for item in inputs]
        with draft_files(path.parent, document.model_copy(update={"inputs": inputs})) as finder:
            evaluator = evaluator_of(finder, values)
        outputs = derive_outputs(
            evaluator,
            document.precision,
            report,
            lowerable=document.precision == "f32",
            prefix=f"batch_{size}." if len(chosen.by_batch_size) > 1 else "",
        )
        for spec in (output.spec for output in outputs):
            checks = f"tolerances for {', '.join(spec.tolerances)}" if spec.tolerances else "exact"
            report(f"output {spec.name}: {describe(spec.shape, DTYPES[spec.dtype])}, {checks}")
        files |= {output.spec.file: output.content for output in outputs}
        batches.append(Batch(batch_size=size, inputs=inputs, outputs=[o.spec for o in outputs]))
    copies = {n: p for n, p in parts.items() if not (remote or _is_same(p, folder / n))}
    if not replace:
        _refuse_to_replace(folder, [*copies, *files])
    _copy(copies, folder)
    sized = dict(batches[0]) | {"batches": tuple(batches[1:])}
    write_case(folder, document.model_copy(update=sized), files)


def _gather(source: str, cache: Cache) -> tuple[ModelProto, dict[str, Path], dict[str, RemoteFile]]:
    """Return the graph; its file and then its data, by name; and where these came from."""
    remote: dict[str, RemoteFile] = {}
    is_url = "://" in source

    def fetch(name: str) -> Path:
        if not is_url:
            if not (path := Path(source).expanduser().absolute().parent / name).is_file():
                raise BadFileError(f"{path} is missing, or is not a file")
            return path
        url = f"{source.rpartition('/')[0]}/{name}" if remote else source
        path = download(url, None, cache, lambda _activity: None)
        remote[name] = RemoteFile(url=url, sha256=cache.file_digest(path))
        return path

    name = file_name_of(source) if is_url else Path(source).name
    parts = {name: fetch(name)}
    model = onnx_graphs.read_graph(parts[name])
    for location in map(PurePosixPath, onnx_graphs.external_locations(model)):
        if location.is_absolute() or ".." in location.parts:
            raise BadFileError(f"{source} has external data outside its folder: {location}")
        parts[str(location)] = fetch(str(location))
    return model, parts, remote


def _refuse_other_than_tensors(model: ModelProto, path: Path) -> None:
    for info in [*model.graph.input, *model.graph.output]:
        code = info.type.tensor_type.elem_type
        if not code or type_name(onnx_graphs.element_type(code)) not in DTYPES:
            raise UnfitError(f"{path}: '{info.name}' is not a tensor of numbers, as a case needs")


def _precision(model: ModelProto) -> str:
    graphs = list(onnx_graphs.graphs_in(model.graph))
    operators = {node.op_type for graph in graphs for node in graph.node}
    if any(name in QUANTIZERS or name.startswith(("QLinear", "DynamicQ")) for name in operators):
        return QUANTIZED
    types = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    types |= {info.type.tensor_type.elem_type for info in [*model.graph.input, *model.graph.output]}
    return "f16" if TensorProto.FLOAT16 in types else "f32"


def _summary(item: InputSpec) -> str:
    kind = describe(item.shape, DTYPES[item.dtype])
    if item.file:
        return f"{kind}, as given"
    values = made_input(item)
    span = f" from {values.min().item():.6g} to {values.max().item():.6g}" if values.size else ""
    return f"{kind}, {'seeded' if item.seeded else 'fixed'}{span}"


def _is_same(path: Path, other: Path) -> bool:
    return other.exists() and path.samefile(other)


def _refuse_to_replace(folder: Path, names: list[str]) -> None:
    for path in (folder / name for name in names):
        if path.exists():
            raise UnfitError(f"{path} exists; give each case a folder of its own, or add --force")


def _copy(parts: Mapping[str, Path], folder: Path) -> None:
    """Replace nothing until every copy is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as draft:
        whole = [
            shutil.copyfile(path, Path(draft, str(n))) for n, path in enumerate(parts.values())
        ]
        for name, copy in zip(parts, whole, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy.replace(folder / name)
