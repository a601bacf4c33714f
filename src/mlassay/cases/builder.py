"""Writing a case's folder."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from mlassay.cases.case_file import CASE_FILE, CaseFile, InputSpec, WeightsSource, WeightsSpec
from mlassay.cases.stored_outputs import StoredOutput, files_of
from mlassay.config.reading import read_document
from mlassay.errors import UnfitError

# No JSON string holds a line break, so this leaves names such as "x[1,2]" alone.
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+.,\de\s]+\]")
_PARAMETER = re.compile(r'\{\s+"name": [^{}]+"spread": [^{}]+\}')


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


def write_case(folder: Path, document: CaseFile, files: Mapping[str, bytes | Path]) -> None:
    """Write or copy the files. Replace nothing until all are on the disk, and `case.json` last."""
    contents = {**files, CASE_FILE: to_json(document)}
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
        if document.weights:  # Only such a case can have had a pin, whose files are now stale.
            for path in folder.glob("real_weights.*.np[yz]"):
                if path.name not in _real_weights_files(document):
                    path.unlink()
    except OSError as error:
        raise UnfitError(f"cannot write {folder}: {error.strerror}") from error


def write_pin(
    folder: Path,
    sources: dict[str, WeightsSource],
    outputs: Sequence[StoredOutput],
    inputs: Mapping[InputSpec, bytes] | None = None,
) -> None:
    """Replace the case's real weights and their references, and leave the rest as it is."""
    document = read_case(folder)
    pin = WeightsSpec(
        sources=sources,
        inputs=tuple(inputs) if inputs else None,
        outputs=tuple(output.spec for output in outputs),
    )
    files = files_of(outputs)
    files.update({str(spec.file): content for spec, content in (inputs or {}).items()})
    weights = {**document.weights, "real_weights": pin}
    write_case(folder, document.model_copy(update={"weights": weights}), files)


def copy_case(name: str, origin: Path, suite: Path) -> None:
    """Copy a case, and those whose modules it links, unless the suite already has them."""
    if has_case(suite / name):
        return
    document = read_case(origin / name)
    for module in document.modules or [str(document.onnx)]:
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
    return os.path.relpath(path, folder) if path.is_relative_to(folder.parents[1]) else str(path)


def _real_weights_files(document: CaseFile) -> set[str | None]:
    pin = document.weights.get("real_weights", WeightsSpec())
    bounds = {one.by_element for spec in pin.outputs for one in spec.tolerances.values()}
    return bounds | {spec.file for spec in pin.outputs} | {spec.file for spec in pin.inputs or ()}
