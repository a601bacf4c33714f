"""`mlassay export --checkpoint`, on a tiny pipeline that diffusers saved."""

import hashlib
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlassay.cases.builder import read_case
from mlassay.records import Extent, FailureKind, Outcome

pytestmark = pytest.mark.slow

ENCODER = "tiny/prompt_encoder"
SCOPES = ("text_encoder", "text_encoder_2", "unet", "vae")
TEXT_WEIGHTS = "text_encoder_2/model.safetensors"
VAE_WEIGHTS = "diffusion_pytorch_model.safetensors"


class Tokenizer:
    """Reads a prompt that is written as token ids, and frames it as CLIP's tokenizer does."""

    model_max_length = 77

    def __init__(self, padding):
        self.padding = padding

    def tokenize(self, prompt):
        return []  # The pipeline looks here for textual inversions only.

    def __call__(self, prompts, **_):
        import torch

        rows = [[49406, *map(int, prompt.split()), 49407] for prompt in prompts]
        padded = [row + [self.padding] * (77 - len(row)) for row in rows]
        return SimpleNamespace(input_ids=torch.tensor(padded))


@pytest.fixture(scope="module")
def pipeline(torch):
    """In f32, with values that f16 holds exactly, initialized by the libraries and not by us."""
    from diffusers import StableDiffusionXLPipeline

    from mlassay.recipes.sdxl.architectures import TINY, construct
    from mlassay.recipes.sdxl.denoising import euler_scheduler

    torch.manual_seed(0)
    models = {scope: construct(TINY, scope).half().float().eval() for scope in SCOPES}
    return StableDiffusionXLPipeline(
        **models,
        tokenizer=None,
        tokenizer_2=None,
        scheduler=euler_scheduler(),
        add_watermarker=False,
    )


@pytest.fixture(scope="module")
def saved(pipeline, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    pipeline.save_pretrained(folder)
    return folder


@pytest.fixture
def checkpoint(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoint")


def edit(path, change):
    save_file(change(load_file(path)), path)


def scaled(key, factor):
    return lambda tensors: {**tensors, key: tensors[key] * factor}


def test_the_pinned_image_is_the_one_that_diffusers_own_pipeline_makes(
    export, suite, pipeline, saved
):
    from mlassay.recipes.sdxl.catalog import PROMPT_TOKENS, RECIPES
    from mlassay.recipes.sdxl.denoising import STEPS
    from mlassay.recipes.sdxl.evaluation import arguments

    assert not export("tiny/pipeline", "--checkpoint", saved)
    pipeline.tokenizer, pipeline.tokenizer_2 = Tokenizer(49407), Tokenizer(0)
    pipeline.image_processor.register_to_config(do_normalize=False)
    image = pipeline(
        prompt=" ".join(map(str, PROMPT_TOKENS)),
        negative_prompt="",
        latents=arguments(RECIPES["tiny/pipeline"], "f32")[2],
        num_inference_steps=STEPS,
        output_type="pt",
    ).images
    pinned = np.load(suite / "tiny/pipeline/real_weights.image.npy")
    np.testing.assert_allclose(pinned, image.numpy(), atol=1e-4)
    assert pinned.std() > 0.1


def test_pinned_weights_verify_on_iree_and_other_weights_are_red(
    export, run_case, suite, checkpoint
):
    assert not export(ENCODER, "--checkpoint", checkpoint)
    assert run_case(ENCODER, "real_weights").extent is Extent.VERIFIED

    def checksum():
        return hashlib.sha256((checkpoint / TEXT_WEIGHTS).read_bytes()).hexdigest()

    pinned = checksum()
    edit(checkpoint / TEXT_WEIGHTS, scaled("text_model.encoder.layers.0.mlp.fc2.weight", -1))
    assert run_case(ENCODER, "real_weights").outcome is Outcome.ERROR

    # With the checksum out of the way, the numbers catch it too.
    case_file = suite / ENCODER / "case.json"
    case_file.write_text(case_file.read_text().replace(pinned, checksum()))
    assert run_case(ENCODER, "real_weights").failure.kind is FailureKind.WRONG_OUTPUT


def test_a_vae_that_overflows_is_refused_and_another_can_stand_in(export, suite, checkpoint, saved):
    edit(checkpoint / "vae" / VAE_WEIGHTS, scaled("decoder.conv_in.weight", 5e4))
    complaint = export("tiny/vae_decoder", "--checkpoint", checkpoint)
    assert "not finite in f16" in complaint
    assert "--checkpoint vae=" in complaint
    assert "real_weights" not in read_case(suite / "tiny/vae_decoder").weights

    fixed = saved / "vae"
    assert not export(
        "tiny/vae_decoder", "--checkpoint", checkpoint, "--checkpoint", f"vae={fixed}"
    )
    source = read_case(suite / "tiny/vae_decoder").weights["real_weights"].sources["vae"]
    assert (source.checkpoint, list(source.files)) == (str(fixed), [VAE_WEIGHTS])


def test_a_repository_is_pinned_by_its_commit_and_checksums(export, suite, saved, monkeypatch):
    names = [path.relative_to(saved).as_posix() for path in saved.rglob("*.safetensors")]
    commits = {("owner/model", "v1"): "c" * 40}
    monkeypatch.setattr("mlassay.cases.weights.hub_listing", lambda *key: (names, commits[key]))
    folders = {("owner/model", "c" * 40): saved}
    monkeypatch.setattr(
        "mlassay.cases.weights.hub_download",
        lambda repository, name, revision: folders[repository, revision] / name,
    )
    assert not export(ENCODER, "--checkpoint", "owner/model@v1")
    source = read_case(suite / ENCODER).weights["real_weights"].sources["text_encoder_2"]
    assert (source.checkpoint, source.revision) == ("owner/model", "c" * 40)
    checksum = hashlib.sha256((saved / TEXT_WEIGHTS).read_bytes()).hexdigest()
    assert source.files == {TEXT_WEIGHTS: checksum}


def without_projection(tensors):
    return {key: value for key, value in tensors.items() if key != "text_projection.weight"}


def with_small_projection(tensors):
    return {**tensors, "text_projection.weight": np.ones((2, 2), np.float32)}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: path.unlink(), "no safetensors file for 'text_encoder_2'"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "text_encoder_2"),
        (lambda path: edit(path, without_projection), "no tensor 'text_projection.weight'"),
        (lambda path: edit(path, with_small_projection), "has the shape [2, 2]"),
        (lambda path: edit(path, scaled("text_projection.weight", np.nan)), "not finite in f32"),
        (lambda path: shutil.rmtree(path.parents[1]), "neither a folder nor a repository"),
    ],
)
def test_a_bad_checkpoint_is_explained_and_loses_nothing(
    export, snapshot, saved, checkpoint, damage, complaint
):
    assert not export(ENCODER, "--checkpoint", saved)
    before = snapshot()
    damage(checkpoint / TEXT_WEIGHTS)
    assert complaint in export(ENCODER, "--checkpoint", checkpoint)
    assert snapshot() == before


def test_a_scope_without_a_source_is_named(export, saved):
    complaint = export(ENCODER, "--checkpoint", f"text_encoder={saved}")
    assert "also needs --checkpoint text_encoder_2=SOURCE" in complaint
