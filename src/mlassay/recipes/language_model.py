"""SmolLM2 in `suites/models`, made as a user's PyTorch module is. Its inputs are real text."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from mlassay.adding.add import Request, build_case
from mlassay.adding.inputs import InputChoices, UserData
from mlassay.adding.tensors import as_array, as_given
from mlassay.adding.torch_model import Flat, TorchModel, varying_axes
from mlassay.cases.builder import write_case
from mlassay.cases.case_file import RemoteFile
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, hub_download

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_CHECKPOINT = "model.safetensors"
_MOST_KEPT = 50_000
_TEXT = (
    "A compiler turns a program into another that computes the same thing. For a neural network "
    "the same is never exact, because floating-point sums depend on their order. So a test needs "
    "a bound: wide enough for every right answer, and narrow enough to catch the wrong ones. "
    "Language models make this hard, since a few of their values are far larger than the rest."
)
CASES = {
    "smollm2/prefill": ("the prefill of a prompt", (7, 32, 65)),
    "smollm2/decode": ("one decode step with a key-value cache", (16,)),
}
"""Each case's description, and the lengths of its prompts."""


class _Step(Flat):
    """Gives the last token's logits, and the keys and values of the tokens that it was given.

    A cache is one tensor: layers, keys then values, batch, heads, tokens, features.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model, lambda inputs: (inputs, {}))

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        ids, *past = inputs
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past[0] if past else ()):
            cache.update(keys, values, layer)
        logits = self.model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits
        tokens = slice(-1, None) if past else slice(None)
        new = [torch.stack([one.keys, one.values])[..., tokens, :] for one in cache.layers]
        return {"logits": logits[:, 0], "new_cache": torch.stack(new)}


def remake_case(name: str, folder: Path, cache: Cache, report: Report) -> None:
    what, lengths = CASES[name]
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(
        _REPOSITORY, revision=_REVISION, attn_implementation="eager", dtype=torch.float16
    )
    step = _Step(network.eval())
    tokenizer = transformers.AutoTokenizer.from_pretrained(_REPOSITORY, revision=_REVISION)
    ids = np.array([tokenizer(_TEXT).input_ids])
    data = {f"tokens_{length}": {"input_ids": ids[:, :length]} for length in lengths}
    if name.endswith("decode"):
        data = {f"past_{length}": _after_prefill(step, ids, length) for length in lengths}
    sets = list(data.values())
    weights = RemoteFile(
        url=f"hf://{_REPOSITORY}@{_REVISION}/{_CHECKPOINT}",
        sha256=cache.file_digest(hub_download(_REPOSITORY, _CHECKPOINT, _REVISION)),
    )
    model = TorchModel(step, sets[-1], varying_axes(sets), name, report, weights)
    choices = InputChoices([UserData(as_given(inputs), name=key) for key, inputs in data.items()])
    document, files = build_case(model, Request(choices), report, _MOST_KEPT)
    description = f"Hugging Face's SmolLM2 ({_REPOSITORY}, Apache-2.0) in f16: {what}."
    write_case(folder, document.model_copy(update={"description": description}), files)


def _after_prefill(step: _Step, ids: Any, length: int) -> dict[str, Any]:
    with torch.no_grad():
        cache = step.named_outputs(torch.from_numpy(ids[:, :length]))["new_cache"]
    return {"input_ids": ids[:, length : length + 1], "cache": as_array(cache)}
