"""Making a case's folder. Every case that mlassay writes goes through `CaseBuilder`."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from mlassay.cases.calibration import Calibration, reseeded
from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import (
    CASE_FILE,
    CaseFile,
    DataSet,
    InputSpec,
    OutputSpec,
    SeededInput,
    WeightsKind,
    WeightsSource,
    WeightsSpec,
)
from mlassay.cases.case_json import JsonCase, cases_of
from mlassay.cases.stored_outputs import StoredOutput, files_of, store_checks, tensor_file
from mlassay.cases.suite import Suite
from mlassay.cases.values import made_input
from mlassay.config.reading import read_document
from mlassay.errors import UnfitError
from mlassay.numerics.element_types import Shape, Tensor, type_name
from mlassay.references.proof import Checks
from mlassay.storage.cache import Cache

if TYPE_CHECKING:
    from mlassay.references.evaluator import Evaluator

Inputs = Mapping[str, InputSpec | Tensor]
"""By name, in the model's order: an entry of `case.json`, or values that need a file."""

# No JSON string holds a line break, so this leaves names such as "x[1,2]" alone.
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+.,\de\s]+\]")
_DATA_FILE = re.compile(r"(in|out)put_\d+\.")
_PARAMETER = re.compile(r'\{\s+"name": [^{}]+"spread": [^{}]+\}')


class CaseBuilder:
    """A case in memory, until `write` puts it on the disk.

    1. Start it with the model's files and the keys of `case.json` that describe the model.
    2. For an ONNX model, `evaluator` gives `references/` what it needs to derive the checks.
    3. Give it data in one of three ways: `set_inputs` and `set_outputs` for one test,
       `add_data_set` for each of several, or `set_weights` for each kind of weights.
    4. `write` it. The keys are validated then, and nothing is replaced if that fails.
    """

    def __init__(self, files: Mapping[str, bytes | Path] | None = None, **keys: Any) -> None:
        self.files = dict(files or {})
        """What the folder gets, by name: the content, or a file to copy."""
        self.keys: dict[str, Any] = {"file_format": "mlassay_case_v1", **keys}

    @classmethod
    def editing(cls, folder: Path) -> Self:
        """Start from the case in a folder, whose other files will stay as they are."""
        keys = dict(read_case(folder))
        keys["$schema"] = keys.pop("json_schema")
        return cls(**keys)

    def copy(self, **keys: Any) -> Self:
        return type(self)(self.files, **(self.keys | keys))

    @property
    def document(self) -> CaseFile:
        return CaseFile.model_validate(self.keys)

    def set_inputs(self, inputs: Inputs) -> None:
        self.keys["inputs"] = self._store_inputs(inputs, self._unused(""))

    def set_outputs(
        self, checks: Mapping[str, Checks], most_kept: int | None = None
    ) -> tuple[OutputSpec, ...]:
        """Prove and store the checks, which go by precision, the model's own first.

        Of an output with more than `most_kept` elements, a sample is stored.
        """
        outputs = self._store_outputs(store_checks(checks, self._unused(""), most_kept))
        self.keys["outputs"] = outputs
        return outputs

    def add_data_set(
        self,
        name: str,
        batch_size: int,
        inputs: Inputs,
        checks: Mapping[str, Checks],
        most_kept: int | None = None,
        *,
        is_only: bool = False,
    ) -> tuple[OutputSpec, ...]:
        """Its files begin with its name, unless it is the case's only data set."""
        prefix = self._unused("" if is_only else f"{name}.")
        data_set = DataSet(
            name=name,
            batch_size=batch_size,
            inputs=self._store_inputs(inputs, prefix),
            outputs=self._store_outputs(store_checks(checks, prefix, most_kept)),
        )
        self.keys["data_sets"] = (*self.keys.get("data_sets", ()), data_set)
        return data_set.outputs

    def set_weights(
        self,
        kind: WeightsKind,
        outputs: Sequence[StoredOutput] = (),
        sources: Mapping[str, WeightsSource] | None = None,
        inputs: Sequence[InputSpec] = (),
    ) -> None:
        """`inputs` replace the case's own for this kind of weights."""
        spec = WeightsSpec(
            sources=dict(sources or {}),
            inputs=tuple(inputs) or None,
            outputs=self._store_outputs(outputs),
        )
        self.keys["weights"] = self.keys.get("weights", {}) | {kind: spec}

    def case(self, folder: Path) -> JsonCase:
        """Return the first test, as it reads once the files are in this folder."""
        return cases_of(self.document, folder, Suite(folder))[0]

    def evaluator(self, inputs: Inputs, folder: Path | None = None) -> "Evaluator":
        """Assemble the ONNX model as a test would, so that the references hold for what gets run.

        `folder` is where the model's files already lie. Without it they are written to a scratch
        folder.
        """
        draft = self.copy(data_sets=())
        draft.set_inputs(inputs)
        with tempfile.TemporaryDirectory(prefix="mlassay-") as scratch:
            if folder is None:
                folder = Path(scratch, "case")
                _write_files(folder, self.files)
            files = FileFinder(draft.case(folder), Cache(Path(scratch, "cache")))
            return evaluator_of(files, input_values(inputs))

    def write(self, folder: Path) -> None:
        document = self.document
        if CASE_FILE in self._model_files:
            raise UnfitError(f"one of the model's files is named {CASE_FILE}; give it another name")
        _write_files(folder, {**self.files, CASE_FILE: to_json(document)})
        if document.weights:  # Only such a case can have had a pin, whose files are now stale.
            pinned = _data_files(document.weights.get("real_weights", WeightsSpec()))
            for path in folder.glob("real_weights.*.np[yz]"):
                if path.name not in pinned:
                    path.unlink()

    @property
    def _model_files(self) -> list[str]:
        """Those that the user named. A graph refers to its data by name, so they must keep it."""
        copied = [name for name, content in self.files.items() if isinstance(content, Path)]
        return [*copied, *self.keys.get("remote_files", ())]

    def _unused(self, prefix: str) -> str:
        """Lengthen a prefix until no input's or output's file can replace one of the model's."""
        for name in self._model_files:
            if name.startswith(prefix) and _DATA_FILE.match(name, len(prefix)):
                return self._unused(f"{prefix}test.")
        return prefix

    def _store_inputs(self, inputs: Inputs, prefix: str) -> tuple[InputSpec, ...]:
        specs = []
        for index, (name, item) in enumerate(inputs.items()):
            if not isinstance(item, InputSpec):
                file, content = tensor_file(f"{prefix}input_{index}", item)
                self.files[file] = content
                item = InputSpec(
                    name=name, shape=item.shape, dtype=type_name(item.dtype), file=file
                )
            specs.append(item)
        return tuple(specs)

    def _store_outputs(self, outputs: Sequence[StoredOutput]) -> tuple[OutputSpec, ...]:
        self.files |= files_of(outputs)
        return tuple(output.spec for output in outputs)


def evaluator_of(files: FileFinder, inputs: Sequence[Tensor]) -> "Evaluator":
    """Load a case's ONNX model and its weights into memory."""
    from safetensors.numpy import load_file

    from mlassay.graphs.onnx_graphs import read_graph
    from mlassay.references.evaluator import Evaluator

    model = files.case.onnx_model(files)
    graph = read_graph(model.bare_graph or model.path)
    weights = load_file(str(model.weights.source)) if model.weights else {}
    arguments = [*inputs, *(weights[info.name] for info in graph.graph.input[len(inputs) :])]
    return Evaluator(files.locate(str(files.case.onnx)), graph, arguments)


def seeded_input(
    name: str, shape: Shape, dtype: str, center: float, spread: float, seed: int = 0
) -> InputSpec:
    seeded = SeededInput(seed=seed, center=center, spread=spread)
    return InputSpec(name=name, shape=shape, dtype=dtype, seeded=seeded)


def by_name(specs: Sequence[InputSpec]) -> Inputs:
    return {spec.name: spec for spec in specs}


def input_values(inputs: Inputs) -> list[Tensor]:
    return [made_input(item) if isinstance(item, InputSpec) else item for item in inputs.values()]


def seeded_samples(inputs: Inputs) -> list[list[Tensor]]:
    """Return the inputs on which a config calibrates unless it is given others."""
    specs = [item for item in inputs.values() if isinstance(item, InputSpec)]
    count = Calibration().samples if any(spec.seeded for spec in specs) else 1
    samples = []
    for step in range(1, count + 1):
        varied = {spec.name: reseeded(spec, step) for spec in specs}
        samples.append(input_values({**inputs, **varied}))
    return samples


def read_case(folder: Path) -> CaseFile:
    return read_document(folder / CASE_FILE, CaseFile)


def has_case(folder: Path) -> bool:
    return (folder / CASE_FILE).is_file()


def to_json(document: BaseModel) -> bytes:
    """Indented JSON with each shape, and each parameter of a manifest, on one line."""
    stated = document.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    head = document.model_dump(include={"file_format", "precision", "seed"})
    text = json.dumps({**head, **stated}, indent=2)
    for pattern in (_LIST_OF_NUMBERS, _PARAMETER):
        text = pattern.sub(lambda found: json.dumps(json.loads(found[0])), text)
    return f"{text}\n".encode()


def _write_files(folder: Path, contents: Mapping[str, bytes | Path]) -> None:
    """Replace nothing until all the files are on the disk, and then in the order given."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as draft:
            for number, content in enumerate(contents.values()):
                if isinstance(content, Path):
                    shutil.copyfile(content, Path(draft, str(number)))
                else:
                    Path(draft, str(number)).write_bytes(content)
            for number, name in enumerate(contents):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(draft, str(number)).replace(folder / name)
    except OSError as error:
        raise UnfitError(f"cannot write {folder}: {error.strerror}") from error


def copy_case(name: str, origin: Path, suite: Path) -> None:
    """Copy a case, and those whose modules it links, unless the suite already has them."""
    if has_case(suite / name):
        return
    document = read_case(origin / name)
    called = [call.model for call in document.onnx_calls]
    for module in filter(None, [CASE_FILE, *document.modules, *called, document.onnx]):
        linked = Path(os.path.normpath(Path(name, module))).parent
        if not has_case(suite / linked):
            try:
                shutil.copytree(
                    origin / linked,
                    suite / linked,
                    copy_function=shutil.copyfile,
                    dirs_exist_ok=True,
                )
            except OSError as error:
                raise UnfitError(f"cannot write {suite / linked}: {error}") from error


def recorded_path(path: Path, folder: Path) -> str:
    """Relative to the case for a path in its suite, which can then move; otherwise absolute."""
    path, folder = path.expanduser().resolve(), folder.resolve()
    if path.is_relative_to(folder.parents[1]):
        return os.path.relpath(path, folder)
    return str(path)


def _data_files(test: CaseFile | DataSet | WeightsSpec) -> set[str]:
    names = {spec.file for spec in test.inputs or ()}
    for output in test.outputs:
        names.update((output.file, output.block_sums))
        names.update(tolerance.by_element for tolerance in output.tolerances.values())
    return set(filter(None, names))
