"""A user's ONNX model: a file or an address."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from mlassay.adding.model import (
    InputSet,
    Signature,
    UserModel,
    precision_of,
    random_error,
    with_named_dimensions,
)
from mlassay.cases.builder import CaseBuilder, seeded_samples
from mlassay.cases.case_file import RemoteFile
from mlassay.errors import BadFileError, UnfitError
from mlassay.graphs import onnx_graphs
from mlassay.graphs.onnx_graphs import all_nodes, attribute_of, element_type, graphs_in, nodes_in
from mlassay.numerics.element_types import DTYPES, type_name
from mlassay.references.evaluator import EvaluationError, Evaluator
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.precisions import QUANTIZED
from mlassay.references.proof import Checks
from mlassay.references.simulation import QUANTIZERS
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, download, file_name_of
from mlassay.storage.redaction import has_credentials

# These hand their first input on: with the same values, or for a table with the same rows.
_SAME_VALUES = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape"),
    *("Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
_SAME_ROWS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")


class OnnxFile(UserModel):
    """Its references come from the two ONNX engines, which must agree."""

    can_be_fixed = True

    def __init__(self, source: str, cache: Cache, report: Report) -> None:
        model, parts, remote = _gather(source, cache)
        name, self._path = next(iter(parts.items()))
        super().__init__(str(self._path), report)
        self.inputs = self._signature(model.graph.input)
        self.outputs = self._signature(model.graph.output)
        self.precision = _precision(model)
        for input_name in self.inputs:
            self.table_rows[input_name] = min(
                _tables_indexed_by(model.graph, input_name), default=0
            )
        self.case = CaseBuilder(
            {} if remote else parts,
            description=f"Made from {name}.",
            precision=self.precision,
            onnx=name,
            dynamic_shapes=self.has_dynamic_inputs,
            remote_files=remote,
        )

    def checks(self, test: InputSet, trusted: str | None) -> dict[str, Checks]:
        evaluator = self.case.evaluator(test.inputs, self._path.parent)
        try:
            return derive_checks(
                evaluator,
                self.precision,
                self.report,
                lowerable=self.precision == "f32",
                given=test.witnesses,
                trusted=trusted,
                samples=seeded_samples(test.inputs),
            )
        except UnfitError as error:
            random = [node.op_type for node in all_nodes(evaluator.graph) if _is_random(node)]
            if random and _varies(evaluator):
                raise random_error(self.origin, random) from error
            raise

    def _signature(self, infos: Iterable[ValueInfoProto]) -> Signature:
        found = {}
        for info in infos:
            declared = onnx_graphs.declared_type(info)
            if declared is None or declared.dtype not in DTYPES:
                raise UnfitError(
                    f"{self.origin}: '{info.name}' is not a tensor of numbers, as a case needs"
                )
            found[info.name] = with_named_dimensions(declared, info.name)
        return found


def _gather(source: str, cache: Cache) -> tuple[ModelProto, dict[str, Path], dict[str, RemoteFile]]:
    """Return the graph; its file and then its data, by name; and where these came from."""
    remote: dict[str, RemoteFile] = {}
    is_url = "://" in source

    def fetch(name: str) -> Path:
        if not is_url:
            if not (path := Path(source).expanduser().absolute().parent / name).is_file():
                raise BadFileError(f"{path} is missing, or is not a file")
            return path
        address, mark, query = source.partition("?")
        url = f"{address.rpartition('/')[0]}/{name}{mark}{query}" if remote else source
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
    # A case is for committing, so it gets copies in place of an address with credentials.
    return model, parts, {} if has_credentials(source) else remote


def _is_random(node: NodeProto) -> bool:
    """A Dropout's third input can put it in training mode."""
    is_training = node.op_type == "Dropout" and any(node.input[2:])
    return is_training or node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def _varies(evaluator: Evaluator) -> bool:
    with suppress(EvaluationError):
        one, other = evaluator.run(times=2)
        return any(one[name].tobytes() != other[name].tobytes() for name in one)
    return False


def _precision(model: ModelProto) -> str:
    operators = {node.op_type for node in nodes_in(model.graph)}
    if any(name in QUANTIZERS or name.startswith(("QLinear", "DynamicQ")) for name in operators):
        return QUANTIZED
    codes = {tensor.data_type for tensor in _initializers(model.graph)}
    codes |= {info.type.tensor_type.elem_type for info in [*model.graph.input, *model.graph.output]}
    return precision_of({type_name(element_type(code)) for code in codes})


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    for part in graphs_in(graph):
        yield from part.initializer


def _tables_indexed_by(graph: GraphProto, name: str) -> Iterator[int]:
    """Yield the length of each constant table in which the input looks up rows."""
    indices = {name}
    tables = {tensor.name: tuple(tensor.dims) for tensor in _initializers(graph)}
    for node in nodes_in(graph):
        if node.op_type == "Constant" and (value := attribute_of(node, "value", None)):
            tables[node.output[0]] = tuple(value.dims)
        if node.op_type in _SAME_ROWS and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        if node.op_type in _SAME_VALUES and node.input[0] in indices:
            indices.add(node.output[0])
        if node.op_type == "Gather" and node.input[1] in indices and node.input[0] in tables:
            yield tables[node.input[0]][attribute_of(node, "axis", 0)]
