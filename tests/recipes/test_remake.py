"""`mlassay export` with seeded weights."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from mlassay.cases.builder import copy_case, has_case, read_case
from mlassay.recipes.selection import bundled_suite
from mlassay.records import Extent

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("transformers")]

NORM = "blocks/group_norm"
NAMES = sorted(
    f"{path.parts[-3]}/{path.parts[-2]}" for path in bundled_suite().glob("*/*/case.json")
)

DECIMAL = re.compile(r"(\d+\.\d+)")


@pytest.fixture
def pinned(export, suite, tmp_path):
    weights = dict.fromkeys(("conv_norm_out.weight", "conv_norm_out.bias"), np.ones(320, "f2"))
    save_file(weights, tmp_path / "diffusion_pytorch_model.safetensors")
    assert not export(NORM, "--checkpoint", tmp_path)
    return suite / NORM


def test_each_bundled_case_has_the_inputs_of_its_recipe():
    from mlassay.recipes.sdxl.catalog import RECIPES

    assert sorted(RECIPES) == NAMES
    for name, recipe in RECIPES.items():
        case = read_case(bundled_suite() / name)
        assert (case.description, case.inputs) == (recipe.description, recipe.inputs), name


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("full/")])
def test_pytorch_still_gives_the_bundled_reference(name):
    from mlassay.recipes.sdxl.catalog import RECIPES
    from mlassay.recipes.sdxl.evaluation import run
    from mlassay.recipes.sdxl.seeding import seeded_weight

    stored = read_case(bundled_suite() / name).weights["seeded"].outputs
    for values, output in zip(run(RECIPES[name], seeded_weight, "f32"), stored, strict=True):
        # On another CPU some of a quantized network's values round to the next level.
        atol = output.tolerances["f16"].atol if RECIPES[name].quantized else 5e-4
        np.testing.assert_allclose(values, np.load(bundled_suite() / name / output.file), atol=atol)


def test_the_tiny_unet_has_every_kind_of_block_of_the_full_one():
    from mlassay.recipes.sdxl.architectures import FULL, TINY, skeleton

    def kinds(size):
        return {type(module).__name__ for module in skeleton(size, "unet").modules()}

    assert kinds(TINY) == kinds(FULL) >= {"DownBlock2D", "UNetMidBlock2DCrossAttn", "Upsample2D"}


def test_a_remade_case_verifies_and_is_the_same_every_time(export, run_case, suite, snapshot):
    assert not export("blocks/time_embedding")
    first = snapshot()
    assert run_case("blocks/time_embedding", "seeded").extent is Extent.VERIFIED
    shutil.rmtree(suite)
    assert not export("blocks/time_embedding")
    assert snapshot() == first


def test_a_linked_case_brings_only_the_cases_that_the_suite_lacks(export, suite, snapshot):
    for name in ("tiny/unet_f16", "tiny/vae_decoder", "tiny/prompt_encoder"):
        copy_case(name, bundled_suite(), suite)
    (suite / "tiny/unet_f16/model.mlir").write_bytes(b"left alone")
    assert not export("tiny/pipeline")
    assert has_case(suite / "tiny/scheduled_unet")
    assert (suite / "tiny/unet_f16/model.mlir").read_bytes() == b"left alone"
    for name in ("tiny/scheduled_unet/model.mlir", "tiny/pipeline/model.mlir"):
        made, bundled = (
            DECIMAL.split((root / name).read_text()) for root in (suite, bundled_suite())
        )
        assert made[::2] == bundled[::2]
        # PyTorch computes the schedule in f32, whose last bit depends on the CPU's instructions.
        assert list(map(float, made[1::2])) == pytest.approx(list(map(float, bundled[1::2])), 3e-7)


def test_remaking_keeps_pinned_weights(export, pinned):
    pin = read_case(pinned).weights["real_weights"]
    reference = (pinned / pin.outputs[0].file).read_bytes()
    assert not export(NORM)
    assert read_case(pinned).weights["real_weights"] == pin
    assert (pinned / pin.outputs[0].file).read_bytes() == reference


@pytest.mark.parametrize("edit", [('"center": 1.0', '"center": 2.0'), ('"inputs"', "<<<<<<<")])
def test_pins_that_no_longer_hold_are_dropped_only_on_request(export, pinned, snapshot, edit):
    case_file = pinned / "case.json"
    case_file.write_text(case_file.read_text().replace(*edit))
    before = snapshot()
    assert "--drop-pins" in export("blocks/time_embedding", NORM)
    assert snapshot() == before

    assert not export(NORM, "--drop-pins")
    assert list(read_case(pinned).weights) == ["seeded"]
    assert not list(pinned.glob("real_weights.*"))


def test_an_unknown_case_is_refused_before_anything_is_written(export, suite):
    assert "did you mean 'tiny/unet_f16'" in export(NORM, "tiny/unet_fp16")
    assert not suite.exists()
