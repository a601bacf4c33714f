"""Example inputs that suit the task of a transformers model.

A decoder gets two steps: a prefill of 16 tokens, and one token with the cache. If it is recurrent,
or with --dim, --range or --expected, it gets one call, as other text models do: 16 tokens, of which
2 are padding. An image has the config's size or 224x224, and speech is 16,000 samples or a
spectrogram.
"""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import transformers

from mlassay.adding.request import AddRequest, UserData, as_given
from mlassay.errors import UnfitError
from mlassay.numerics.seeded import seeded_tensor

_TOKENS, _PADDING, _DECODER_TOKENS = 16, 2, 4
_IMAGE_SIDE, _AUDIO_SAMPLES = 224, 16_000


def with_examples(module: Any, request: AddRequest, source: str) -> AddRequest:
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
        wants_one_call = request.sizes or request.ranges or request.data[0].expected
        if name in takes and not wants_one_call and not _is_recurrent(config):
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


def _is_recurrent(config: Any) -> bool:
    """Such a layer runs other code in a step than in a prefill, so one program cannot do both."""
    layers = transformers.DynamicCache(config=config).layers
    return any(hasattr(layer, "recurrent_states") for layer in layers)
