"""The pretrained models of `suites/models`, each at one commit of its publisher's repository."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mlassay.cases.case_file import InputSpec
from mlassay.recipes.small_graphs import seeded


@dataclass(frozen=True)
class Pretrained:
    title: str
    repository: str
    revision: str
    model_class: str
    """Its name in transformers."""
    inputs: Callable[[int], tuple[InputSpec, ...]]
    """Takes the batch size."""
    output_names: tuple[str, ...]
    forward: Callable[..., tuple[Tensor, ...]]
    """Takes the model, then the inputs."""


class Function(nn.Module):
    """Tensors in, tensors out."""

    def __init__(self, model: nn.Module, forward: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._forward(self.model, *inputs)


def _token_ids(batch: int, tokens: int, first: int, last: int) -> InputSpec:
    return seeded("input_ids", (batch, tokens), "i64", (first + last) / 2, (last - first) / 2)


def _bert_inputs(batch: int, tokens: int) -> tuple[InputSpec, ...]:
    # Each row has more padding than the one before.
    mask = [int(place < tokens - 3 * (row + 1)) for row in range(batch) for place in range(tokens)]
    return (
        _token_ids(batch, tokens, 2000, 29_000),  # Whole words and their pieces.
        InputSpec(name="attention_mask", shape=(batch, tokens), dtype="i64", values=tuple(mask)),
        seeded("token_type_ids", (batch, tokens), "i64", 1, 1),
    )


def _encode(model: Any, ids: Tensor, mask: Tensor, types: Tensor) -> tuple[Tensor, ...]:
    return (model(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state,)


def _predict_tokens(model: Any, ids: Tensor) -> tuple[Tensor, ...]:
    # GPT-2's logits lie near -60. That offset means nothing, and would dwarf any error.
    logits = model(input_ids=ids, use_cache=False).logits
    return (logits - logits.mean(-1, keepdim=True),)


def _decode_speech(model: Any, ids: Tensor, audio: Tensor) -> tuple[Tensor, ...]:
    states = model.model.decoder(input_ids=ids, encoder_hidden_states=audio, use_cache=False)
    return (model.proj_out(states.last_hidden_state),)


RESNET = Pretrained(
    "Microsoft's ResNet-50 v1.5",
    "microsoft/resnet-50",
    "34c2154c194f829b11125337b98c8f5f9965ff19",
    "ResNetForImageClassification",
    lambda batch: (seeded("pixel_values", (batch, 3, 224, 224), "f32", 0.0, 2.0),),
    ("logits",),
    lambda model, pixels: (model(pixels).logits,),
)
BERT = Pretrained(
    "Google's BERT base (uncased)",
    "google-bert/bert-base-uncased",
    "86b5e0934494bd15c9632b12f734a8a67f723594",
    "BertModel",
    lambda batch: _bert_inputs(batch, 128),
    ("last_hidden_state",),
    _encode,
)
DISTILGPT2 = Pretrained(
    "Hugging Face's DistilGPT-2",
    "distilbert/distilgpt2",
    "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "GPT2LMHeadModel",
    lambda batch: (_token_ids(batch, 32, 0, 50_000),),
    ("centered_logits",),
    _predict_tokens,
)
MINILM = Pretrained(
    "Sentence Transformers' all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "BertModel",
    lambda batch: _bert_inputs(batch, 32),
    ("last_hidden_state",),
    _encode,
)
_WHISPER = (
    "openai/whisper-tiny",
    "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "WhisperForConditionalGeneration",
)
WHISPER_ENCODER = Pretrained(
    "The encoder of OpenAI's Whisper tiny",
    *_WHISPER,
    lambda batch: (seeded("input_features", (batch, 80, 3000), "f32", 0.0, 1.0),),
    ("last_hidden_state",),
    lambda model, features: (model.model.encoder(features).last_hidden_state,),
)
WHISPER_DECODER = Pretrained(
    "The decoder of OpenAI's Whisper tiny",
    *_WHISPER,
    lambda batch: (
        _token_ids(batch, 16, 0, 50_000),
        seeded("encoder_hidden_states", (batch, 1500, 384), "f32", 0.0, 2.0),
    ),
    ("logits",),
    _decode_speech,
)
