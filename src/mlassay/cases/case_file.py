"""The models of `case.json` and of its parameter manifests. Paths are relative to the case."""

import hashlib
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from mlassay.config.reading import Document, did_you_mean
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer, type_name
from mlassay.numerics.seeded import seeded_chunks
from mlassay.numerics.tensor_type import TensorType
from mlassay.numerics.tolerance import Tolerance

CASE_FILE = "case.json"
_LONE_WITNESS = re.compile(r"(ONNX Runtime|\w+) \S+( in f\d+)? alone\b")


def _known_type(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"unknown element type '{name}'{did_you_mean(name, DTYPES)}")
    return name


ElementType = Annotated[str, AfterValidator(_known_type)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
WeightsKind = Literal["seeded", "splats", "real_weights"]


class TensorEntry(Document):
    """A tensor as a stored file lists it."""

    name: str
    shape: tuple[NonNegativeInt, ...]
    dtype: ElementType

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, type_name(DTYPES[self.dtype]))


class Parameter(TensorEntry):
    """One weight. Its seeded values are uniform on center ± spread."""

    center: float = 0.0
    spread: float


class ParameterManifest(Document):
    """The weights that a graph leaves out."""

    file_format: Literal["mlassay_parameters_v1"] = "mlassay_parameters_v1"
    seed: int = 0
    sha256: Sha256
    """Of the seeded values of all parameters, in the order listed."""
    parameters: tuple[Parameter, ...]


def seeded_values(parameter: Parameter, seed: int) -> Iterator[Tensor]:
    count, dtype = math.prod(parameter.shape), DTYPES[parameter.dtype]
    return seeded_chunks(seed, parameter.name, count, dtype, parameter.center, parameter.spread)


def splat_value(parameter: Parameter) -> float:
    """Not zero, on which a GPU draws less power and runs faster than on real data."""
    return parameter.center + parameter.spread / 100


def seeded_checksum(parameters: tuple[Parameter, ...], seed: int) -> str:
    digest = hashlib.sha256()
    for parameter in parameters:
        for chunk in seeded_values(parameter, seed):
            digest.update(chunk.tobytes())
    return digest.hexdigest()


class SeededInput(Document):
    """Values uniform on center ± spread, made from the seed and the input's name."""

    seed: int = 0
    center: float = 0.0
    spread: float


class InputSpec(TensorEntry):
    """One argument, given in exactly one of three ways."""

    seeded: SeededInput | None = None
    values: tuple[int | float, ...] | None = None
    """Every element, flattened."""
    file: str | None = None
    """An .npy file, or under any other name the raw buffer."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.seeded, self.values, self.file].count(None) != 2:
            raise ValueError("give exactly one of 'seeded', 'values' and 'file'")
        if self.values is not None and len(self.values) != math.prod(self.shape):
            raise ValueError(f"{len(self.values)} values do not fill the shape {list(self.shape)}")
        return self


class OutputSpec(TensorEntry):
    """One result, with the shape and type in which the program returns it."""

    file: str
    """The reference: an .npy file, which may be of a wider type, or else the raw buffer."""
    source: str = ""
    """What computed the reference, and what confirmed it."""
    recorded_by: str = ""
    """The back end whose stack computed the reference, if nothing else confirmed it. Under that
    back end the test runs unchecked."""
    sample_step: PositiveInt = 1
    """The file holds every n-th element of the flattened result. Alone, it verifies nothing."""
    block_sums: str | None = None
    """For a sample, an .npz file. Its array 'sums' holds the signed sum of the elements from each
    sampled one to the next, and 'masks' any values that the sums leave out."""
    tolerances: dict[str, Tolerance] = {}
    """By precision. Integers need none, and then must match exactly."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_source(cls, keys: Any) -> Any:
        """Earlier releases said only in `source` that a reference had one witness."""
        if not isinstance(keys, dict) or "recorded_by" in keys:
            return keys
        if found := _LONE_WITNESS.match(str(keys.get("source"))):
            return keys | {"recorded_by": found[1].replace(" ", "").lower()}
        return keys

    @model_validator(mode="after")
    def _floats_have_a_tolerance(self) -> Self:
        if not self.tolerances and not is_integer(DTYPES[self.dtype]):
            raise ValueError("a floating-point output needs 'tolerances'")
        return self


class WeightsSource(Document):
    """Where the real values of one scope are: in a checkpoint, or in an archive used as it is."""

    checkpoint: str | None = None
    """A folder, or a repository on the Hugging Face hub."""
    revision: str | None = None
    """The repository's commit."""
    archive: str | None = None
    """An .irpa file."""
    files: dict[str, Sha256]
    """Checksums: of each safetensors file by its path in the checkpoint, or of the archive."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.checkpoint is None) == (self.archive is None):
            raise ValueError("give exactly one of 'checkpoint' and 'archive'")
        if not self.files:
            raise ValueError("'files' must hold at least one checksum")
        return self


class WeightsSpec(Document):
    """One kind of weights. With no outputs it runs unchecked, or for real weights is unpinned."""

    sources: dict[str, WeightsSource] = {}
    """By scope; for `real_weights` only."""
    inputs: tuple[InputSpec, ...] | None = None
    """In place of the case's own inputs."""
    outputs: tuple[OutputSpec, ...] = ()


class DataSet(Document):
    """One set of inputs, with its references. It is one test."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    batch_size: PositiveInt = 1
    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...]


class WeightFile(Document):
    """The weights of one parameter scope, by name."""

    file: str
    """A safetensors file, or without `dtype` any archive that IREE reads."""
    dtype: ElementType | None = None
    """The type that the model takes, if the file holds its floats in another."""


class RemoteFile(Document):
    url: str
    """http(s)://… or hf://OWNER/REPOSITORY[@REVISION]/PATH"""
    sha256: Sha256


class OnnxCall(Document):
    """One call of an ONNX model with static shapes. Values have names of the case's own."""

    model: str
    inputs: tuple[str, ...]
    """In the model's order. Each is an input of the case, or a result of an earlier call."""
    outputs: tuple[str, ...]
    """In the model's order. A name that is given again stands for the new value from then on."""

    @model_validator(mode="after")
    def _names_each_result(self) -> Self:
        for name in self.outputs:
            if self.outputs.count(name) > 1:
                raise ValueError(f"the call of {self.model} gives '{name}' twice")
        return self


class CaseFile(Document):
    """A model, its inputs and its reference outputs."""

    file_format: Literal["mlassay_case_v1"]
    json_schema: str | None = Field(None, alias="$schema")
    description: str = ""
    marks: tuple[Annotated[str, Field(pattern=r"^[a-z]\w*$")], ...] = ()
    """pytest marks. `full` cases are left out unless `-m` names that mark."""
    skip: str | None = None
    """Why the case cannot be expressed. It is then counted as skipped."""
    precision: str = "f32"
    """Selects each output's tolerance."""
    batch_size: PositiveInt = 1
    modules: tuple[str, ...] = ()
    """MLIR sources, each compiled alone, in link order: the one with `function` is last."""
    function: str | None = None
    returns_state: bool = False
    """The function changes globals or arguments, and its outputs hold all that it changes."""
    onnx: str | None = None
    """The model as ONNX. IREE reads it only if there are no `modules`."""
    onnx_calls: tuple[OnnxCall, ...] = ()
    """In place of `onnx`, for MIGraphX and ONNX Runtime: models that the host calls in turn. The
    last call gives the outputs."""
    dynamic_shapes: bool = False
    """The ONNX model has dynamic dimensions. It is fixed to the shapes of `inputs`."""
    parameters: dict[str, str] = {}
    """The manifest of each parameter scope."""
    inputs: tuple[InputSpec, ...] = ()
    outputs: tuple[OutputSpec, ...] = ()
    """For a model that holds its own weights."""
    data_sets: tuple[DataSet, ...] = ()
    """In place of `inputs` and `outputs`. All run one program, whose dynamic dimensions stay
    dynamic unless `dynamic_shapes` asks to fix them."""
    weight_files: dict[str, WeightFile] = {}
    """By parameter scope, for `modules` that have only one set of weights."""
    weights: dict[WeightsKind, WeightsSpec] = {}
    """For a model with `parameters`: one test for each kind."""
    remote_files: dict[str, RemoteFile] = {}
    """Files that are downloaded when the folder lacks them, by the name that the case uses."""
    written_files: tuple[str, ...] = ()
    """The files that `add` wrote into the folder. `add --force` removes no others."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_batches(cls, keys: Any) -> Any:
        """Earlier releases stored further batch sizes as `batches`. Read each as a data set."""
        if not isinstance(keys, dict) or "batches" not in keys:
            return keys
        keys = dict(keys)
        batches = keys.pop("batches")
        if not isinstance(batches, list) or not all(isinstance(one, dict) for one in batches):
            raise ValueError("'batches' must be a list of objects")
        if not batches:
            return keys
        if not keys.get("dynamic_shapes") or keys.get("modules") or keys.get("data_sets"):
            raise ValueError("'batches' needs 'dynamic_shapes', and no 'modules' or 'data_sets'")
        first = {
            "batch_size": keys.pop("batch_size", 1),
            "inputs": keys.pop("inputs", ()),
            "outputs": keys.pop("outputs", ()),
        }
        named = [{"name": f"batch_{one.get('batch_size', 1)}", **one} for one in [first, *batches]]
        return keys | {"data_sets": named}

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.modules or self.onnx or self.onnx_calls):
            raise ValueError("give 'modules' or 'onnx'")
        if self.onnx and self.onnx_calls:
            raise ValueError("give only one of 'onnx' and 'onnx_calls'")
        if self.weights and self.outputs:
            raise ValueError("with 'weights', give 'outputs' under each kind of weights")
        if bool(self.weights) != bool(self.parameters):
            raise ValueError("give 'parameters' and 'weights' together")
        if "seeded" in self.weights and not self.weights["seeded"].outputs:
            raise ValueError("seeded weights need 'outputs'; use 'splats' to run unchecked")
        if self.data_sets and (self.inputs or self.outputs or self.weights):
            raise ValueError("'data_sets' replaces 'inputs', 'outputs' and 'weights'")
        names = [one.name for one in self.data_sets]
        if len(set(names)) < len(names):
            raise ValueError(f"a data set's name is given twice: {names}")
        if twice := self.weight_files.keys() & self.parameters.keys():
            raise ValueError(f"'{min(twice)}' is in both 'parameters' and 'weight_files'")
        return self
