"""Making `suites/models`: graphs without weights, and references from the real ones."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
from onnx import ModelProto
from safetensors import safe_open

from mlassay.adding.torch_to_onnx import PYTORCH, Origin, traced, weightless_graph
from mlassay.cases.builder import write_case
from mlassay.cases.case_file import Batch, CaseFile, InputSpec, RemoteFile
from mlassay.cases.drafts import draft_files, evaluator_of, seeded_samples
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.cases.stored_outputs import files_of, store_checks
from mlassay.cases.values import made_input
from mlassay.recipes import language_model, pretrained
from mlassay.recipes.pretrained import Function, Pretrained
from mlassay.recipes.sdxl.evaluation import TORCH_TYPES
from mlassay.recipes.selection import select
from mlassay.references.evaluator import Evaluator
from mlassay.references.int8 import calibrate, dynamic_int8, static_int8
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.simulation import Ranges
from mlassay.references.tolerances import QUANTIZED
from mlassay.references.witnesses import Witness
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, hub_download

_CHECKPOINT = "model.safetensors"
_MOST_KEPT = 50_000


@dataclass(frozen=True)
class _Form:
    model: Pretrained
    description: str = "in f32"
    float_type: str = "f32"
    quantize: Callable[[ModelProto, Ranges], ModelProto] | None = None
    batch_sizes: tuple[int, ...] = (1,)


_STATIC = "with static int8 products in QDQ form"
_FORMS = {
    "resnet50/f32": _Form(pretrained.RESNET, batch_sizes=(1, 4)),
    "resnet50/int8": _Form(pretrained.RESNET, _STATIC, quantize=static_int8),
    "bert_base/f16": _Form(pretrained.BERT, "in f16", "f16"),
    "bert_base/int8": _Form(pretrained.BERT, _STATIC, quantize=static_int8),
    "distilgpt2/f32": _Form(pretrained.DISTILGPT2),
    "distilgpt2/int8": _Form(
        pretrained.DISTILGPT2, "with dynamic int8 products", quantize=dynamic_int8
    ),
    "minilm/f32": _Form(pretrained.MINILM, batch_sizes=(1, 4)),
    "whisper_tiny/encoder": _Form(pretrained.WHISPER_ENCODER),
    "whisper_tiny/decoder": _Form(pretrained.WHISPER_DECODER),
}


def remake_cases(suite: Path, asked: Sequence[str], cache: Cache, report: Report) -> None:
    for name in select(asked, [*_FORMS, *language_model.CASES]):
        report(f"making {suite / name}")
        if name in _FORMS:
            _remake(_FORMS[name], suite / name, cache, report)
        else:
            language_model.remake_case(name, suite / name, cache, report)


def _remake(form: _Form, folder: Path, cache: Cache, report: Report) -> None:
    model, dynamic = form.model, len(form.batch_sizes) > 1
    url = f"hf://{model.repository}@{model.revision}/{_CHECKPOINT}"
    document = CaseFile(
        file_format="mlassay_case_v1",
        description=f"{model.title} ({model.repository}, Apache-2.0), {form.description}.",
        precision=QUANTIZED if form.quantize else form.float_type,
        onnx=MODEL_FILE,
        dynamic_shapes=dynamic,
        remote_files={_CHECKPOINT: RemoteFile(url=url, sha256=cache.file_digest(_weights(model)))},
    )
    graph = _graph(model, form.float_type, dynamic)
    if form.quantize:
        graph = form.quantize(graph, calibrate(graph, _evaluator(graph, document, model.inputs(1))))
    by_size = {}
    for size in form.batch_sizes:
        inputs = model.inputs(size)
        evaluator = _evaluator(graph, document, inputs)
        by_size[size] = derive_checks(
            evaluator,
            document.precision,
            report,
            lowerable=document.precision == "f32",
            # PyTorch has no form of a quantized graph.
            given=[] if form.quantize else [_pytorch(form, inputs)],
            samples=seeded_samples(inputs, evaluator.arguments),
        )
    # A precision that ruins the model at one size is too near to doing so at the others.
    precisions = set.intersection(*map(set, by_size.values()))
    files, batches = {MODEL_FILE: graph.SerializeToString()}, []
    for size, found in by_size.items():
        inputs, checks = model.inputs(size), {key: found[key] for key in found if key in precisions}
        outputs = store_checks(checks, f"batch_{size}." if dynamic else "", _MOST_KEPT)
        files |= files_of(outputs)
        batches.append(Batch(batch_size=size, inputs=inputs, outputs=[o.spec for o in outputs]))
    sized = dict(batches[0]) | {"batches": tuple(batches[1:])}
    write_case(folder, document.model_copy(update=sized), files)


def _weights(model: Pretrained) -> Path:
    return hub_download(model.repository, _CHECKPOINT, model.revision)


def _load(model: Pretrained, float_type: str) -> Function:
    transformers.logging.set_verbosity_error()  # It lists the checkpoint's heads that go unused.
    transformers.logging.disable_progress_bar()
    loaded = getattr(transformers, model.model_class).from_pretrained(
        model.repository, revision=model.revision, attn_implementation="eager"
    )
    return Function(loaded, model.forward).to(TORCH_TYPES[float_type]).eval()


def _arguments(inputs: Sequence[InputSpec]) -> dict[str, torch.Tensor]:
    return {item.name: torch.from_numpy(made_input(item)) for item in inputs}


@cache
def _graph(model: Pretrained, float_type: str, dynamic: bool) -> ModelProto:
    function = _load(model, float_type)
    # The tracer takes a size of one for a constant.
    arguments = _arguments(model.inputs(2 if dynamic else 1))
    origins = _origins(function, _weights(model))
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


def _evaluator(graph: ModelProto, document: CaseFile, inputs: tuple[InputSpec, ...]) -> Evaluator:
    document = document.model_copy(update={"inputs": inputs})
    with tempfile.TemporaryDirectory() as draft, draft_files(Path(draft), document) as files:
        Path(draft, MODEL_FILE).write_bytes(graph.SerializeToString())
        return evaluator_of(files, [made_input(item) for item in inputs])
