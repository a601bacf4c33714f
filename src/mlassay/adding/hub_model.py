"""A transformers repository on the Hugging Face hub.

Its case names the published weights, pinned to a commit, in place of a copy.
"""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from mlassay.adding.request import AddRequest
from mlassay.adding.torch_call import have_equal_bits
from mlassay.adding.torch_export import Origin
from mlassay.adding.torch_model import Checkpoint, TorchModel
from mlassay.adding.torch_reading import read_module
from mlassay.cases.case_file import RemoteFile
from mlassay.errors import BadFileError
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, hub_download, hub_listing

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_MOST_KEPT = 50_000


def read_repository(
    source: str, request: AddRequest, cache: Cache, report: Report
) -> tuple[TorchModel, AddRequest]:
    repository, _, wanted = source.removeprefix("hf://").rstrip("/").partition("@")
    names, revision = hub_listing(repository, wanted or None)
    files = list(filter(_WEIGHTS.fullmatch, names))
    if not files or _CONFIG not in names:
        raise BadFileError(
            f"{source} is not a transformers model with config.json and model.safetensors; "
            "for an ONNX file in it, add that file's path to the address"
        )
    report(f"downloading {repository} at {revision}")
    paths = {name: hub_download(repository, name, revision) for name in files}
    if _INDEX in names:
        hub_download(repository, _INDEX, revision)
    module = _load(hub_download(repository, _CONFIG, revision).parent, repository)
    remote = {
        name: RemoteFile(url=f"hf://{repository}@{revision}/{name}", sha256=cache.file_digest(path))
        for name, path in paths.items()
    }
    checkpoint = Checkpoint(remote, _places(module, paths))
    model, request = read_module(module, request, report, repository, checkpoint)
    model.case.keys["description"] = f"{type(module).__name__} from {repository}."
    model.most_kept = _MOST_KEPT
    return model, request


def _load(folder: Path, repository: str) -> Any:
    """Load it in f32, as the class that it was saved from. The repository's own code never runs."""
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        return kind.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # Its many error classes share no other base.
        raise BadFileError(f"transformers cannot load {repository}: {error}") from error


def _places(module: Any, paths: dict[str, Path]) -> dict[str, Origin]:
    """Find each parameter by its values, since transformers renames tensors as it loads them."""
    places = {}
    with ExitStack() as opened:
        by_shape: dict[tuple[int, ...], list[tuple[Origin, torch.Tensor]]] = {}
        for name, path in paths.items():
            file = opened.enter_context(safe_open(path, "pt"))  # type: ignore[no-untyped-call,unused-ignore]
            for key in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(key)
                by_shape.setdefault(tensor.shape, []).append(((name, key), tensor))
        for name, parameter in module.named_parameters():
            candidates = by_shape.get(parameter.shape, [])
            for number, (place, tensor) in enumerate(candidates):
                if _holds(tensor, parameter):
                    places[name] = place
                    del candidates[number]
                    break
    return places


def _holds(stored: torch.Tensor, parameter: torch.Tensor) -> bool:
    """A few values rule out most tensors, before the whole is converted."""
    pairs = (stored.flatten()[:8], parameter.flatten()[:8]), (stored, parameter)
    return all(have_equal_bits(one.to(other.dtype), other) for one, other in pairs)
