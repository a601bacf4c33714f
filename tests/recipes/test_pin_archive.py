"""`mlassay export --archive`, with a group norm whose expected output numpy computes."""

import subprocess
import sys

import numpy as np
import pytest
from iree.runtime import ParameterIndex

from mlassay.cases.builder import read_case
from mlassay.numerics.seeded import seeded_tensor
from mlassay.records import Extent, FailureKind, Outcome

CASE = "blocks/group_norm"
SHAPE = (2, 320, 16, 16)
WEIGHT = np.linspace(5, 15, 320).astype(np.float16)
BIAS = np.linspace(-1, 1, 320).astype(np.float16)


def group_norm(features):
    groups = features.astype(np.float64).reshape(2, 32, -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(
        groups.var(-1, keepdims=True) + 1e-5
    )
    return normal.reshape(SHAPE) * WEIGHT[:, None, None] + BIAS[:, None, None]


def write_archive(path, **parameters):
    index = ParameterIndex()
    for name, values in parameters.items():
        index.add_buffer(f"conv_norm_out.{name}", values)
    index.create_archive_file(str(path))


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_archive("right.irpa", weight=WEIGHT, bias=BIAS)
    features = seeded_tensor(0, "features", SHAPE, np.dtype(np.float16), 1.0, 1.732)
    np.save("expected.npy", group_norm(features))


def pinning(archive="right.irpa", expected="expected.npy"):
    return [CASE, "--archive", f"unet={archive}", "--expected", expected]


@pytest.mark.slow
def test_a_pinned_archive_verifies_until_it_is_replaced(export, run_case):
    assert not export(*pinning())
    assert run_case(CASE, "real_weights").extent is Extent.VERIFIED

    write_archive("right.irpa", weight=WEIGHT, bias=-BIAS)
    record = run_case(CASE, "real_weights")
    assert record.outcome is Outcome.ERROR
    assert "is not the file from which the references" in record.failure.model_dump_json()


@pytest.mark.slow
def test_an_archive_that_did_not_give_the_expected_output_is_red(export, run_case):
    write_archive("wrong.irpa", weight=WEIGHT, bias=-BIAS)
    assert not export(*pinning("wrong.irpa"))
    assert run_case(CASE, "real_weights").failure.kind is FailureKind.WRONG_OUTPUT


def test_inputs_and_outputs_may_be_the_users_own_raw_buffers(export, run_case, suite):
    features = np.random.default_rng(1).uniform(-1, 1, SHAPE).astype(np.float16)
    features.tofile("input.bin")
    group_norm(features).astype(np.float16).tofile("output.bin")
    assert not export(*pinning(expected="output.bin"), "--input", "input.bin")
    assert run_case(CASE, "real_weights").extent is Extent.VERIFIED

    assert not export(*pinning())
    assert read_case(suite / CASE).weights["real_weights"].inputs is None
    assert not list((suite / CASE).glob("real_weights.input.*"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (pinning("absent.irpa"), "absent.irpa is not a file"),
        (pinning("text.irpa"), "text.irpa is not a parameter archive"),
        (pinning("partial.irpa"), "has no parameter 'conv_norm_out.bias'"),
        (pinning("f32.irpa"), "has 1,280 bytes, but 320xf16 takes 640"),
        (pinning(expected="absent.npy"), "absent.npy is not a file"),
        (pinning(expected="small.npy"), "holds 3xf64, but 'output' is 2x320x16x16xf16"),
        (pinning(expected="nan.npy"), "not finite"),
        (pinning(expected="zeros.npy"), "would accept all zeros"),
        (pinning()[:3], "give --expected once for each of output"),
        (pinning()[1:], "one case at a time"),
        ([*pinning(), "--archive", "vae=right.irpa"], "needs exactly --archive unet=FILE"),
        ([*pinning(), "--archive", "unet=right.irpa"], "given twice for unet"),
        ([CASE, "--archive", "right.irpa"], "write SCOPE=VALUE"),
        ([CASE, "--expected", "expected.npy"], "go with --archive"),
        (["blocks/groupnorm", *pinning()[1:]], "did you mean 'blocks/group_norm'"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(export, snapshot, tmp_path, arguments, complaint):
    (tmp_path / "text.irpa").write_text("not an archive\n" * 100)
    write_archive("partial.irpa", weight=WEIGHT)
    write_archive("f32.irpa", weight=WEIGHT.astype(np.float32), bias=BIAS)
    np.save("small.npy", np.ones(3))
    np.save("nan.npy", np.full(SHAPE, np.nan))
    np.save("zeros.npy", np.zeros(SHAPE))
    assert not export(*pinning())
    before = snapshot()
    assert complaint in export(*arguments)
    assert snapshot() == before


@pytest.mark.slow
def test_without_torch_archives_can_be_pinned_and_remaking_names_the_extra(suite):
    def export_without_torch(*arguments):
        script = "import sys; sys.modules['torch'] = None; from mlassay.cli.main import main"
        script += "; sys.exit(main())"
        command = [sys.executable, "-c", script, "export", "--to", str(suite), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert export_without_torch(*pinning()).returncode == 0
    refused = export_without_torch(CASE)
    assert refused.returncode == 4
    assert "pip install 'diffusers>=" in refused.stderr


def test_the_cache_may_be_given_from_the_home_folder(export, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("mlassay.storage.cache._ALWAYS_HASHED", 0)
    assert not export(*pinning(), "--cache-dir=~/cache")
    assert (tmp_path / "home/cache").is_dir()
