"""A transformers repository on the Hugging Face hub, with example inputs that suit its task.

Its case names the published weights, pinned to a commit, in place of a copy.

A decoder gets two steps: a prefill of 16 tokens, and one token with the cache. With --dim, --range
or --expected it gets one call, as other text models do: 16 tokens, of which 2 are padding. An image
has the config's size or 224x224, and speech is 16,000 samples or a spectrogram.
"""

import inspect
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open

from mlassay.adding.request import AddRequest, UserData, as_given
from mlassay.adding.torch_call import have_equal_bits
from mlassay.adding.torch_export import Origin
from mlassay.adding.torch_model import Checkpoint, TorchModel
from mlassay.adding.torch_reading import read_module
from mlassay.cases.case_file import RemoteFile
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.seeded import seeded_tensor
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, hub_download, hub_listing

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_TOKENS, _PADDING, _DECODER_TOKENS = 16, 2, 4
_MOST_KEPT = 50_000
_IMAGE_SIDE, _AUDIO_SAMPLES = 224, 16_000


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
    if not any(data.inputs for data in request.data):
        request = _with_examples(module, request, source)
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


def _with_examples(module: Any, request: AddRequest, source: str) -> AddRequest:
    """A decoder gets a prefill and then a step with its cache. Any other model gets one call."""
    config, main = module.config, module.main_input_name
    takes = inspect.signature(module.forward).parameters
    vocabulary = getattr(config.get_text_config(), "vocab_size", 0)

    def tokens(name: str, count: int) -> Any:
        half = vocabulary / 2
        return seeded_tensor(request.seed, name, (1, count), np.dtype(np.int64), half, half)

    def floats(*shape: int) -> Any:
        return seeded_tensor(request.seed, main, (1, *shape), np.dtype(np.float32), 0, 1)

    inputs = {}
    if main == "input_ids" and module.can_generate() and not config.is_encoder_decoder:
        name = "cache" if "cache" in takes else "past_key_values"  # By the release.
        if name in takes and not (request.sizes or request.ranges or request.data[0].expected):
            cache, data = transformers.DynamicCache(), []
            for step, count in enumerate([_TOKENS, 1]):
                call = {main: tokens(f"{main}_{step}", count), name: cache}
                data.append(UserData(as_given(call), name=f"step_{step}"))
            return replace(request, data=data, is_sequence=True)
    if "input_ids" in takes:
        inputs["input_ids"] = tokens("input_ids", _TOKENS)
        if "attention_mask" in takes:  # With no padding, a mask that is ignored would pass.
            inputs["attention_mask"] = np.array([[1] * (_TOKENS - _PADDING) + [0] * _PADDING])
    if "pixel_values" in takes:
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        sides = np.broadcast_to(getattr(vision, "image_size", _IMAGE_SIDE), 2).tolist()
        inputs["pixel_values"] = floats(getattr(vision, "num_channels", 3), *sides)
    elif main == "input_values":
        inputs[main] = floats(_AUDIO_SAMPLES)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = floats(config.num_mel_bins, 2 * config.max_source_positions)
    if main not in inputs:
        raise UnfitError(f"{source} takes '{main}', for which there is no example; give --input")
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens("decoder_input_ids", _DECODER_TOKENS)
    return replace(request, data=[replace(request.data[0], inputs=as_given(inputs))])
