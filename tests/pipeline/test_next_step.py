"""What a red test leaves for the one who triages it."""

import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from mlassay.errors import MlassayError
from mlassay.numerics.compare import Reference
from mlassay.numerics.images import save_images
from mlassay.numerics.tolerance import Tolerance
from mlassay.storage.cache import Cache
from mlassay.triage.case_names import find_case
from support import ABS, CHECKOUT, WRONG, write_case, write_config
from triage.faults import write_linears

RUN = ("run", "suite", "--config-files", "c.json", "--summary-file", "s.md")


@pytest.mark.slow
def test_each_failure_ends_with_a_command_that_fits_it_and_works(mlassay, tmp_path):
    write_case(tmp_path / "suite/it's wrong", WRONG)
    write_case(tmp_path / "suite/my_unet", WRONG)
    write_case(tmp_path / "suite/model", WRONG, f"{ABS}// {'Many operations. ' * 200}\n")
    write_case(tmp_path / "suite/broken", "--input=@absent.npy")
    write_linears(tmp_path / "suite/onnx", [8, 8], planted="w0")
    write_config(tmp_path / "c.json")
    done = mlassay(*RUN)
    commands = {
        name.partition("/")[2] or name: r.triage_command for name, r in done.records.items()
    }
    assert commands.pop("broken") == ""
    assert commands["onnx"] == "mlassay bisect layers suite/onnx --config-files c.json"
    assert commands["model"] == "mlassay bisect layers suite/model --config-files c.json"
    assert commands["my_unet"] == "mlassay repro suite/my_unet --config-files c.json"
    for command in commands.values():
        assert f"To triage it:\n  {command}\n" in done.output
        assert f"{command}\n```" in (tmp_path / "s.md").read_text()
    assert mlassay(*shlex.split(commands["it's wrong"])[1:]).code == 0


@pytest.mark.slow
def test_a_wrong_image_is_saved_beside_the_results(mlassay, tmp_path):
    shutil.copytree(CHECKOUT / "suites/sdxl/tiny/vae_decoder", tmp_path / "vae")
    image = np.load(path := tmp_path / "vae/seeded.image.npy")
    image[..., :20, :30] = image.max()
    np.save(path, image)
    done = mlassay("run", "vae", "-k", "seeded", "--config-files", "onnxruntime_cpu_default")
    assert all(name.startswith("results-images/") for name in done.record.images)
    expected, actual, difference = (np.array(Image.open(tmp_path / x)) for x in done.record.images)
    assert expected[:20, :30].min() == 255 > actual[:20, :30].mean() + 50
    assert difference[:20, :30].mean() > 50 > difference[20:].max()


def test_a_sampled_reference_and_a_nan_can_be_pictured(tmp_path):
    ramp = np.broadcast_to(np.arange(20, dtype=np.float32)[:, None], (2, 3, 20, 16)).copy()
    reference = Reference("image", ramp.shape, ramp.dtype, ramp.ravel()[::7].copy(), Tolerance(), 7)
    ramp[1, 0, 5, 2] = np.nan
    expected, actual, _ = (np.array(Image.open(x)) for x in save_images(ramp, reference, tmp_path))
    assert expected.shape == actual.shape == (20, 32, 3)
    assert list(actual[5, 18]) == [255, 0, 255]
    assert np.median(abs(expected.astype(int) - actual)) == 0


@pytest.mark.parametrize(
    "name",
    [
        "unet_f16/splats",
        "sdxl/tiny/unet_f16/splats",
        f"{CHECKOUT}/suites/sdxl/tiny/unet_f16/splats",
        f"{CHECKOUT}/suites/sdxl/tiny/unet_f16/case.json::splats[iree_cpu_default]",
    ],
)
def test_a_case_is_found_by_path_name_or_test_id(shared_cache, name):
    case = find_case(name, Cache(shared_cache))
    assert (case.name, case.variant) == ("sdxl/tiny/unet_f16", "splats")


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("pipeline", "names 2 cases"),
        (f"{CHECKOUT}/suites/sdxl", "not the folder of one case"),
        (f"{CHECKOUT}/suites/sdxl/tiny/unet_f16/seed", "the case has seeded, splats"),
    ],
)
def test_a_name_that_is_not_one_cases_is_refused(shared_cache, name, says):
    with pytest.raises(MlassayError, match=says):
        find_case(name, Cache(shared_cache))
