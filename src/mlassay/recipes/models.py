"""Making `suites/models`: graphs without weights, and references from the real ones.

The float forms' references come from PyTorch in f32. The int8 forms have uint8 values and 7-bit
weights, with one scale for each tensor, and static scales are calibrated on the case's own input.
Their references come from ONNX Runtime with no graph optimization.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from onnx import ModelProto
from safetensors import safe_open
from torch import Tensor, nn

from mlassay.adding.add import build_case
from mlassay.adding.request import AddRequest, UserData, as_array, as_given
from mlassay.adding.torch_call import FlatModule
from mlassay.adding.torch_export import PYTORCH, Origin, traced, weightless_graph
from mlassay.adding.torch_model import Checkpoint, TorchModel, varying_axes
from mlassay.cases.builder import CaseBuilder, by_name, seeded_input, seeded_samples
from mlassay.cases.case_file import InputSpec, RemoteFile
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.cases.values import made_input
from mlassay.cases.weights import WEIGHTS_FILE
from mlassay.recipes.sdxl.evaluation import TORCH_TYPES
from mlassay.recipes.selection import select
from mlassay.references.int8 import Ranges, calibrate, dynamic_int8, static_int8
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.precisions import QUANTIZED
from mlassay.references.proof import Checks
from mlassay.references.witnesses import Witness
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, hub_download

_CHECKPOINT = "model.safetensors"
_MOST_KEPT = 50_000


@dataclass(frozen=True)
class Pretrained:
    """A model at one commit of its publisher's repository."""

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
    return seeded_input("input_ids", (batch, tokens), "i64", (first + last) / 2, (last - first) / 2)


def _bert_inputs(batch: int, tokens: int) -> tuple[InputSpec, ...]:
    # Each row has more padding than the one before.
    mask: list[int] = []
    for row in range(batch):
        padding = 3 * (row + 1)
        mask += [1] * (tokens - padding) + [0] * padding
    return (
        _token_ids(batch, tokens, 2000, 29_000),  # Whole words and their pieces.
        InputSpec(name="attention_mask", shape=(batch, tokens), dtype="i64", values=tuple(mask)),
        seeded_input("token_type_ids", (batch, tokens), "i64", 1, 1),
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
    lambda batch: (seeded_input("pixel_values", (batch, 3, 224, 224), "f32", 0.0, 2.0),),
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
    lambda batch: (seeded_input("input_features", (batch, 80, 3000), "f32", 0.0, 1.0),),
    ("last_hidden_state",),
    lambda model, features: (model.model.encoder(features).last_hidden_state,),
)
WHISPER_DECODER = Pretrained(
    "The decoder of OpenAI's Whisper tiny",
    *_WHISPER,
    lambda batch: (
        _token_ids(batch, 16, 0, 50_000),
        seeded_input("encoder_hidden_states", (batch, 1500, 384), "f32", 0.0, 2.0),
    ),
    ("logits",),
    _decode_speech,
)


@dataclass(frozen=True)
class _Form:
    """One case of a pretrained model."""

    model: Pretrained
    description: str = "in f32"
    float_type: str = "f32"
    quantize: Callable[[ModelProto, Ranges], ModelProto] | None = None
    batch_sizes: tuple[int, ...] = (1,)
    most_kept: int = _MOST_KEPT
    """A sample of logits must be large enough to meet every word of the vocabulary."""


_STATIC = "with static int8 products in QDQ form"
_FORMS = {
    "resnet50/f32": _Form(RESNET, batch_sizes=(1, 4)),
    "resnet50/int8": _Form(RESNET, _STATIC, quantize=static_int8),
    "bert_base/f16": _Form(BERT, "in f16", "f16"),
    "bert_base/int8": _Form(BERT, _STATIC, quantize=static_int8),
    "distilgpt2/f32": _Form(DISTILGPT2, most_kept=52_000),
    "distilgpt2/int8": _Form(
        DISTILGPT2, "with dynamic int8 products", quantize=dynamic_int8, most_kept=52_000
    ),
    "minilm/f32": _Form(MINILM, batch_sizes=(1, 4)),
    "whisper_tiny/encoder": _Form(WHISPER_ENCODER),
    "whisper_tiny/decoder": _Form(WHISPER_DECODER, most_kept=64_000),
}


def remake_cases(suite: Path, asked: Sequence[str], cache: Cache, report: Report) -> None:
    for name in select(asked, [*_FORMS, *_LANGUAGE_CASES]):
        report(f"making {suite / name}")
        if name in _FORMS:
            case = _onnx_case(_FORMS[name], cache, report)
        else:
            case = _language_case(name, cache, report)
        case.write(suite / name)


def _onnx_case(form: _Form, cache: Cache, report: Report) -> CaseBuilder:
    model, dynamic = form.model, len(form.batch_sizes) > 1
    graph = _graph(model, form.float_type, dynamic)
    case = CaseBuilder(
        {MODEL_FILE: graph.SerializeToString()},
        description=f"{model.title} ({model.repository}, Apache-2.0), {form.description}.",
        precision=QUANTIZED if form.quantize else form.float_type,
        onnx=MODEL_FILE,
        dynamic_shapes=dynamic,
        remote_files={_CHECKPOINT: _remote_weights(model.repository, model.revision, cache)},
    )
    if form.quantize:
        ranges = calibrate(graph, case.evaluator(by_name(model.inputs(1))))
        case.files[MODEL_FILE] = form.quantize(graph, ranges).SerializeToString()
    by_size = {size: _checks(form, case, model.inputs(size), report) for size in form.batch_sizes}
    # A precision that ruins the model at one size is too near to doing so at the others.
    precisions = set.intersection(*map(set, by_size.values()))
    for size, found in by_size.items():
        inputs = by_name(model.inputs(size))
        checks = {key: found[key] for key in found if key in precisions}
        if dynamic:
            case.add_data_set(f"batch_{size}", size, inputs, checks, form.most_kept)
        else:
            case.set_inputs(inputs)
            case.set_outputs(checks, form.most_kept)
    return case


def _checks(
    form: _Form, case: CaseBuilder, specs: Sequence[InputSpec], report: Report
) -> dict[str, Checks]:
    inputs, precision = by_name(specs), case.document.precision
    return derive_checks(
        case.evaluator(inputs),
        precision,
        report,
        lowerable=precision == "f32",
        # PyTorch has no form of a quantized graph.
        given=[] if form.quantize else [_pytorch(form, specs)],
        samples=seeded_samples(inputs),
    )


def _remote_weights(repository: str, revision: str, cache: Cache) -> RemoteFile:
    path = hub_download(repository, _CHECKPOINT, revision)
    url = f"hf://{repository}@{revision}/{_CHECKPOINT}"
    return RemoteFile(url=url, sha256=cache.file_digest(path))


def _load(model: Pretrained, float_type: str) -> Function:
    transformers.logging.set_verbosity_error()  # It lists the checkpoint's heads that go unused.
    transformers.logging.disable_progress_bar()
    loaded = getattr(transformers, model.model_class).from_pretrained(
        model.repository, revision=model.revision, attn_implementation="eager"
    )
    return Function(loaded, model.forward).to(TORCH_TYPES[float_type]).eval()


def _arguments(inputs: Sequence[InputSpec]) -> dict[str, torch.Tensor]:
    return {item.name: torch.from_numpy(made_input(item)) for item in inputs}


@functools.cache
def _graph(model: Pretrained, float_type: str, dynamic: bool) -> ModelProto:
    function = _load(model, float_type)
    # The tracer takes a size of one for a constant.
    arguments = _arguments(model.inputs(2 if dynamic else 1))
    origins = _origins(function, hub_download(model.repository, _CHECKPOINT, model.revision))
    program = traced(function, list(arguments.values()), dynamic_batch=dynamic)
    return weightless_graph(program, list(arguments), model.output_names, origins)


def _origins(function: Function, checkpoint: Path) -> dict[str, Origin]:
    """Find each tensor in the checkpoint, which has older names and one copy of tied weights."""
    with safe_open(checkpoint, "numpy") as file:
        keys = {_current_name(key): key for key in file.keys()}  # noqa: SIM118
    state = function.model.state_dict(keep_vars=True)
    stored = {id(tensor): keys[name] for name, tensor in state.items() if name in keys}
    return {f"model.{name}": (_CHECKPOINT, stored[id(tensor)]) for name, tensor in state.items()}


def _current_name(key: str) -> str:
    return key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _pytorch(form: _Form, inputs: Sequence[InputSpec]) -> Witness:
    """PyTorch's results in f32, from the weights as the case rounds them."""
    with torch.no_grad():
        results = _load(form.model, form.float_type).float()(*_arguments(inputs).values())
    outputs = dict(zip(form.model.output_names, (r.numpy() for r in results), strict=True))
    return Witness("pytorch", f"{PYTORCH} in f32", outputs)


# SmolLM2, made as a user's PyTorch module is. Its inputs are real text.

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMOLLM2_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_TEXT = (
    "A compiler turns a program into another that computes the same thing. For a neural network "
    "the same is never exact, because floating-point sums depend on their order. So a test needs "
    "a bound: wide enough for every right answer, and narrow enough to catch the wrong ones. "
    "Language models make this hard, since a few of their values are far larger than the rest."
)
_LANGUAGE_CASES = {
    "smollm2/prefill": ("the prefill of a prompt", (7, 32, 65)),
    "smollm2/decode": ("one decode step with a key-value cache", (16,)),
}
"""Each case's description, and the lengths of its prompts."""


class _CachedStep(FlatModule):
    """Gives the last token's logits, and the keys and values of the tokens that it was given.

    A cache is one tensor: layers, keys then values, batch, heads, tokens, features.
    """

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        ids, *past = inputs
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past[0] if past else ()):
            cache.update(keys, values, layer)
        logits = self.model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits
        tokens = slice(-1, None) if past else slice(None)
        new = [torch.stack([one.keys, one.values])[..., tokens, :] for one in cache.layers]
        return {"logits": logits[:, 0], "new_cache": torch.stack(new)}


def _language_case(name: str, cache: Cache, report: Report) -> CaseBuilder:
    what, lengths = _LANGUAGE_CASES[name]
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(
        _SMOLLM2, revision=_SMOLLM2_REVISION, attn_implementation="eager", dtype=torch.float16
    )
    step = _CachedStep(network.eval())
    tokenizer = transformers.AutoTokenizer.from_pretrained(_SMOLLM2, revision=_SMOLLM2_REVISION)
    ids = np.array([tokenizer(_TEXT).input_ids])
    data = {f"tokens_{length}": {"input_ids": ids[:, :length]} for length in lengths}
    if name.endswith("decode"):
        data = {f"past_{length}": _after_prefill(step, ids, length) for length in lengths}
    sets = list(data.values())
    weights = _remote_weights(_SMOLLM2, _SMOLLM2_REVISION, cache)
    places = {key: (WEIGHTS_FILE, key) for key, _ in network.named_parameters()}
    checkpoint = Checkpoint({WEIGHTS_FILE: weights}, places)
    model = TorchModel(step, sets[-1], varying_axes(sets), name, report, checkpoint)
    for warning in model.warnings:
        report(f"warning: {warning}")
    request = AddRequest([UserData(as_given(inputs), name=key) for key, inputs in data.items()])
    description = f"Hugging Face's SmolLM2 ({_SMOLLM2}, Apache-2.0) in f16: {what}."
    return build_case(model, request, report, _MOST_KEPT).copy(description=description)


def _after_prefill(step: _CachedStep, ids: Any, length: int) -> dict[str, Any]:
    with torch.no_grad():
        cache = step.named_outputs(torch.from_numpy(ids[:, :length]))["new_cache"]
    return {"input_ids": ids[:, length : length + 1], "cache": as_array(cache)}
