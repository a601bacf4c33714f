"""A user's ONNX model: a file or an address."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from onnx import GraphProto, ModelProto, ValueInfoProto

from mlassay.adding.model import Model, Port, Sample, precision_of
from mlassay.cases.case_file import CaseFile, RemoteFile
from mlassay.cases.drafts import draft_files, evaluator_of, seeded_samples
from mlassay.errors import BadFileError, UnfitError
from mlassay.graphs import onnx_graphs
from mlassay.graphs.onnx_graphs import attribute_of, element_type, graphs_in, nodes_in
from mlassay.numerics.element_types import DTYPES, type_name
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.simulation import QUANTIZERS
from mlassay.references.tolerances import QUANTIZED, Checks
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, download, file_name_of

# These hand their first input on: with the same values, or for a table with the same rows.
_SAME_VALUES = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape"),
    *("Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
_SAME_ROWS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")


class OnnxFile(Model):
    def __init__(self, source: str, cache: Cache, report: Report) -> None:
        model, parts, remote = _gather(source, cache)
        name, self._path = next(iter(parts.items()))
        self._report, self.origin = report, str(self._path)
        self.inputs = [self._port(info, model.graph) for info in model.graph.input]
        self.outputs = [self._port(info, model.graph) for info in model.graph.output]
        self.files = {} if remote else {**parts}
        self.document = CaseFile(
            file_format="mlassay_case_v1",
            description=f"Made from {name}.",
            precision=_precision(model),
            onnx=name,
            dynamic_shapes=self.has_dynamic_inputs,
            remote_files=remote,
        )

    def checks(self, sample: Sample, trusted: str | None) -> dict[str, Checks]:
        draft = self.document.model_copy(update={"inputs": sample.specs})
        with draft_files(self._path.parent, draft) as finder:
            evaluator = evaluator_of(finder, sample.values)
        return derive_checks(
            evaluator,
            draft.precision,
            self._report,
            lowerable=draft.precision == "f32",
            given=sample.witnesses,
            trusted=trusted,
            samples=seeded_samples(sample.specs, sample.values),
        )

    def _port(self, info: ValueInfoProto, graph: GraphProto) -> Port:
        kind = info.type.tensor_type
        if not kind.elem_type or type_name(element_type(kind.elem_type)) not in DTYPES:
            raise UnfitError(
                f"{self.origin}: '{info.name}' is not a tensor of numbers, as a case needs"
            )
        # Some converters name every dynamic dimension "?", which then does not make them equal.
        sides = tuple(
            f"{info.name}:{axis}" if size is None or size == "?" else size
            for axis, size in enumerate(onnx_graphs.dimensions(info))
        )
        return Port(
            info.name,
            element_type(kind.elem_type),
            sides if kind.HasField("shape") else None,
            table_rows=min(_tables_indexed_by(graph, info.name), default=0),
        )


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


def _precision(model: ModelProto) -> str:
    operators = {node.op_type for node in nodes_in(model.graph)}
    if any(name in QUANTIZERS or name.startswith(("QLinear", "DynamicQ")) for name in operators):
        return QUANTIZED
    codes = {tensor.data_type for graph in graphs_in(model.graph) for tensor in graph.initializer}
    codes |= {info.type.tensor_type.elem_type for info in [*model.graph.input, *model.graph.output]}
    return precision_of({type_name(element_type(code)) for code in codes})


def _tables_indexed_by(graph: GraphProto, name: str) -> Iterator[int]:
    """Yield the length of each constant table in which the input looks up rows."""
    indices = {name}
    tables = {t.name: tuple(t.dims) for part in graphs_in(graph) for t in part.initializer}
    for node in nodes_in(graph):
        if node.op_type == "Constant" and (value := attribute_of(node, "value", None)):
            tables[node.output[0]] = tuple(value.dims)
        if node.op_type in _SAME_ROWS and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        if node.op_type in _SAME_VALUES and node.input[0] in indices:
            indices.add(node.output[0])
        if node.op_type == "Gather" and node.input[1] in indices and node.input[0] in tables:
            yield tables[node.input[0]][attribute_of(node, "axis", 0)]
