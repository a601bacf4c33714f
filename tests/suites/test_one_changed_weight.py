"""The tiny UNet on the real compiler: green as it is, and red with any one tensor changed."""

import json
import shutil

import pytest

from harness import run_cases
from mlassay.cases.case_file import ParameterManifest, seeded_checksum
from support import CHECKOUT

pytestmark = pytest.mark.slow

UNET = CHECKOUT / "suites/sdxl/tiny/unet_f32"


def test_the_unet_is_verified_and_its_splats_are_not():
    seeded, splats = run_cases(UNET, "iree_cpu_default")
    assert (seeded.extent, splats.extent) == ("verified", "ran unchecked")
    assert seeded.binary_sha256 == splats.binary_sha256


@pytest.mark.parametrize(
    ("name", "repinned", "outcome"),
    [
        ("conv_in.bias", True, "failed"),
        ("mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight", True, "failed"),
        ("up_blocks.1.resnets.1.norm2.weight", True, "failed"),
        ("conv_in.bias", False, "error"),
    ],
)
def test_one_changed_tensor_turns_it_red(tmp_path, name, repinned, outcome):
    shutil.copytree(UNET, tmp_path / "unet")
    path = tmp_path / "unet/unet.parameters.json"
    manifest = json.loads(path.read_text())
    (parameter,) = (item for item in manifest["parameters"] if item["name"] == name)
    parameter["spread"] *= 1.1
    if repinned:  # So that the comparison has to notice, not the checksum.
        changed = ParameterManifest.model_validate(manifest)
        manifest["sha256"] = seeded_checksum(changed.parameters, changed.seed)
    path.write_text(json.dumps(manifest))
    seeded, _ = run_cases(tmp_path / "unet", "iree_cpu_default")
    assert seeded.outcome == outcome
    assert ("wrong numbers" if repinned else "checksum") in seeded.failure.cause
