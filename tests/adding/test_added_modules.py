"""PyTorch modules as people write them: any signature, and state."""

import runpy
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest

import mlassay
from mlassay.adding.request import AddRequest
from mlassay.cases.builder import read_case
from support import CHECKOUT

BOTH = ["iree_cpu_default", "onnxruntime_cpu_default"]


@pytest.fixture
def samples(torch):
    import torch_samples

    return torch_samples


def verdicts(folder, configs=BOTH):
    """Return each test's extent, or the details of its failure."""
    records = mlassay.run(folder, configs=configs).records
    return [r.failure.details or r.failure.cause if r.failure else r.extent for r in records]


def names(specs):
    return [spec.name for spec in specs]


@pytest.mark.slow
def test_any_signature_is_taken_and_all_state_is_checked(torch, samples, tmp_path):
    module, store, x = samples.Everything(), {"keys": torch.ones(4, 8)}, samples.X
    inputs = {"x": x, "pair": samples.Pair(x, x.numpy()), "store": store}
    inputs |= {"rounds": 2, "mask": None, "mode": "mean"}
    first = deepcopy(module)(**deepcopy(inputs) | {"pair": samples.Pair(x, x)}).scores
    folder = mlassay.add(module, to=tmp_path / "case", inputs=inputs, expected=[first])
    assert module.level.eq(1).all()
    assert store["keys"].eq(1).all()
    case = read_case(folder)
    assert names(case.inputs) == ["x", "pair.first", "pair.second", "store.keys", "level"]
    assert names(case.outputs) == ["scores", "skip", "level.after", "store.keys.after"]
    assert verdicts(folder) == ["verified"] * 2

    source = folder / "model.mlir"
    source.write_text(
        source.read_text().replace("1.750000e+00", "1.5").replace("3.750000e-01", "0.5")
    )
    (details,) = verdicts(folder, BOTH[:1])
    assert "level.after: " in details
    assert "store.keys.after: " in details
    assert "scores: " not in details


def rebind(self, x):
    self.held = self.held + x


def write_through_a_view(self, x):
    self.held[0].zero_()


def write_data(self, x):
    self.held.data.add_(x)


def write_through_an_alias(self, x):
    self.others["same"].add_(x)


@pytest.mark.parametrize(
    "write", [rebind, write_through_a_view, write_data, write_through_an_alias]
)
@pytest.mark.parametrize("kind", ["buffer", "attribute"])
def test_every_way_to_change_a_module_is_state(torch, samples, write, kind):
    from mlassay.adding.torch_call import FlatCall

    module = samples.Calling(write)
    module.held = torch.nn.Buffer(torch.ones(2, 8)) if kind == "buffer" else torch.ones(2, 8)
    module.others = {"same": module.held}
    flat, changed = FlatCall(module, {"x": samples.X}, 1), deepcopy(module)
    changed(samples.X)
    inputs = flat.inputs_of(module, {"x": samples.X})
    assert list(inputs) == ["x", "held"]
    for _ in range(2):
        outputs = flat.named_outputs(*inputs.values())
        assert list(outputs) == ["held.after"]
        assert outputs["held.after"].equal(changed.held)
    assert module.held.eq(1).all()


@pytest.mark.slow
def test_a_saved_program_takes_any_signature_too(torch, samples, tmp_path):
    class Step(samples.Everything):
        def forward(self, x, parts, *, rounds, store):
            prediction = super().forward(x, samples.Pair(*parts), store, rounds)
            return {"x": prediction.scores, "none": None}

    keywords = {"rounds": 2, "store": {"keys": torch.ones(4, 8)}}
    program = torch.export.export(Step(), (samples.X, [samples.X + 1, samples.X + 2]), keywords)
    torch.export.save(program, tmp_path / "m.pt2")
    folder = mlassay.add(tmp_path / "m.pt2", to=tmp_path / "case")
    assert names(read_case(folder).outputs) == ["x.after", "level.after", "store.keys.after"]
    assert verdicts(folder, BOTH[1:]) == ["verified"]


@pytest.mark.slow
def test_fp8_stays_fp8_and_an_operator_that_iree_lacks_is_decomposed(torch, samples, tmp_path):
    module = samples.Calling(lambda self, x: torch.sinc(x.float()) @ self.weight.float())
    weight = torch.linspace(-448, 448, 32).reshape(8, 4).to(torch.float8_e4m3fn)
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    folder = mlassay.add(module, to=tmp_path / "case", inputs=[samples.X.to(torch.float8_e5m2)])
    assert read_case(folder).inputs[0].dtype == "f8E5M2"
    text = (folder / "model.mlir").read_text()
    assert "tensor<8x4xf8E4M3FN>" in text
    assert "sinc" not in text
    assert verdicts(folder, BOTH[:1]) == ["verified"]


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda torch, x: x + torch.randn_like(x), "draws random numbers in aten.randn_like"),
        (lambda torch, x: torch.nn.functional.dropout(x), "aten.dropout.default in training mode"),
        (lambda _, x: None, "returns no tensor and changes none"),
        (lambda _, x: x.lost, "PyTorch cannot run Calling: AttributeError"),
    ],
)
def test_a_refusal_names_the_cause(torch, samples, tmp_path, function, complaint):
    module = samples.Calling(lambda _, x: function(torch, x))
    with pytest.raises(mlassay.UnfitError, match=complaint):
        mlassay.add(module, to=tmp_path / "case", inputs=[samples.X])


def test_a_program_that_was_saved_in_training_mode_is_refused(torch, samples, tmp_path):
    program = torch.export.export(torch.nn.BatchNorm1d(8), (samples.X,))
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(mlassay.UnfitError, match=r"batch_norm.* in training mode. Call eval\(\)"):
        mlassay.add(tmp_path / "m.pt2", to=tmp_path / "case")


def test_calls_that_differ_in_a_constant_are_not_one_program(torch, samples, tmp_path):
    class Scale(torch.nn.Module):
        def forward(self, x, factor):
            return x * factor

    with pytest.raises(mlassay.UnfitError, match="'output_0' would be wrong in call 1"):
        mlassay.add(Scale(), to=tmp_path / "case", calls=[[samples.X, 2], [samples.X, 3]])


@pytest.mark.slow
def test_a_sequence_carries_a_growing_cache_and_a_wrong_step_is_named(torch, samples, tmp_path):
    tokens, past = torch.linspace(-9, 9, 40).sin().reshape(5, 8), samples.Past()
    calls = [[x, past] for x in tokens.split([3, 1, 1])]
    folder = mlassay.add(samples.Decoder(), to=tmp_path / "case", calls=calls)
    assert past.keys is None
    steps = read_case(folder).data_sets
    assert [step.inputs[1].shape for step in steps] == [(0, 8), (3, 8), (4, 8)]
    assert np.array_equal(np.load(folder / steps[2].inputs[1].file), tokens[:4] * 1.75)
    assert verdicts(folder) == ["verified"] * 6

    # Attention cannot tell, and the prefill has no old keys to put a new one before.
    benchmark = runpy.run_path(str(CHECKOUT / "benchmarks/decoder_steps.py"))
    benchmark["write_one_position_early"](folder / "model.onnx", ["past.keys"])
    records = mlassay.run(folder, configs=BOTH[1:]).records
    wrong = {
        r.variant: [output.name for output in r.outputs if not output.matches] for r in records
    }
    assert wrong == {"step_0": [], "step_1": ["past.keys.after"], "step_2": ["past.keys.after"]}
    assert [record.outcome for record in records] == ["passed", "failed", "failed"]


@pytest.mark.slow
def test_a_transformers_model_is_taken_with_its_default_cache(torch, transformers, tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5Model(transformers.T5Config(vocab_size=32, **sizes))
    inputs = {"input_ids": torch.arange(5)[None], "decoder_input_ids": torch.arange(3)[None]}
    folder = mlassay.add(model, to=tmp_path / "case", inputs=inputs)
    assert sum(name.endswith(".keys") for name in names(read_case(folder).outputs)) == 2
    assert verdicts(folder, BOTH[1:]) == ["verified"]


@pytest.mark.slow
def test_only_a_decoder_whose_cache_grows_gets_steps_as_its_example(transformers):
    from mlassay.adding.transformers_inputs import with_examples

    sizes = {"vocab_size": 8, "hidden_size": 12, "num_hidden_layers": 1}
    attending = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    recurrent = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    assert with_examples(attending, AddRequest(), "m").is_sequence
    (call,) = with_examples(recurrent, AddRequest(), "m").data
    assert list(call.inputs) == ["input_ids", "attention_mask"]


@pytest.mark.slow
def test_a_hub_model_is_pinned_and_its_weights_are_not_copied(
    torch, transformers, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(
        hub := tmp_path / "hub", max_shard_size=9000
    )
    files = [SimpleNamespace(rfilename=path.name) for path in hub.iterdir()]
    listing = SimpleNamespace(siblings=files, sha="c0ffee")
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: listing)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: hub / name)

    folder = mlassay.add("hf://owner/tiny-0.1", to=tmp_path / "case")
    case = read_case(folder)
    assert names(case.data_sets) == ["step_0", "step_1"]
    assert len(case.remote_files) > 1
    for name, remote in case.remote_files.items():
        assert remote.url == f"hf://owner/tiny-0.1@c0ffee/{name}"
    assert not list(folder.glob("*.safetensors"))
    assert verdicts(folder, BOTH[1:]) == ["verified"] * 2

    files.clear()
    with pytest.raises(mlassay.BadFileError, match="is not a transformers model"):
        mlassay.add("hf://owner/empty", to=tmp_path / "none")
