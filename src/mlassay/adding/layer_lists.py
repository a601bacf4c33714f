"""The steps of `mlassay add` that write a layer list, from a model or from MIOpenDriver lines."""

from pathlib import Path

from mlassay.adding.layer_matching import FoundLayers
from mlassay.adding.miopen import is_text_file, read_commands
from mlassay.adding.request import AddRequest
from mlassay.cases.layers.layer_list import LAYERS_FILE, MOST_SHAPES, list_text
from mlassay.errors import BadFileError, UnfitError
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report
from mlassay.storage.files import write_atomically
from mlassay.text.wording import counted


def add_layers(
    source: str, folder: Path, request: AddRequest, cache: Cache, report: Report
) -> None:
    file, name = folder / LAYERS_FILE, Path(source).expanduser().absolute().name
    if file.exists() and not request.force:
        raise UnfitError(f"{file} exists; give each list a folder of its own, or add --force")
    has_data = any(data.expected for data in request.data)
    if has_data or request.trusted or request.reference_config:
        raise UnfitError("a layer list makes its own references, so it takes none and trusts none")
    if is_text_file(source):
        found, model = read_commands(Path(source).expanduser()), ""
    else:
        from mlassay.adding.model_layers import layers_of

        found, model = layers_of(source, request, cache, report), folder.name
    if not (count := len(found.counts) + len(found.skips)):
        raise BadFileError(f"{source} has no convolution, matmul, attention or norm")
    if count > MOST_SHAPES:
        raise BadFileError(f"{source} has {count:,} shapes, and the limit is {MOST_SHAPES:,}")
    write_list(folder, found, f"Made from {name}.", model)
    report(f"{counted(len(found.counts), 'distinct layer')}, of {found.counts.total():,} in all")
    for skipped, reason in found.skips.items():
        report(f"skipped {skipped}: {reason}")


def write_list(folder: Path, found: FoundLayers, description: str, model: str) -> None:
    try:
        text = list_text(found.counts, found.skips, description, model)
        write_atomically(folder / LAYERS_FILE, text)
    except OSError as error:
        raise UnfitError(f"cannot write {folder}: {error.strerror}") from error
