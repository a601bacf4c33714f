"""Finding MIGraphX and its GPU, choosing a binding, and running under another Python."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from backends.onnx_support import embedding_case, make_target, relu_case, write_section
from mlassay.backends import rocm
from mlassay.backends.migraphx.config import MigraphxOptions
from mlassay.backends.migraphx.installation import find_installation
from mlassay.backends.workers.probing import gpu_and_driver
from mlassay.config.configs import load_config
from mlassay.errors import BadFileError, NoDeviceError, UnfitError

REF = MigraphxOptions(target="ref")
# Debian has no Python module. This one has its calls, and notes that it was imported.
MODULE = """
import pathlib
from mlassay.backends.migraphx.bindings import CBinding
pathlib.Path(__file__).with_name("imported").touch()
_binding = CBinding({folders})
def __getattr__(name):
    return getattr(_binding, name)
"""


def fake_root(folder):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib/libmigraphx_c.so.3").write_text("not a library")
    return folder


@pytest.fixture
def root_with_module(installation, tmp_path):
    root = tmp_path / "root"
    (root / "lib").mkdir(parents=True)
    (root / "usr").symlink_to(installation.root / "usr")
    (root / "lib" / installation.c_library.name).symlink_to(installation.c_library)
    folders = list(map(str, installation.library_folders))
    (root / "lib/migraphx.py").write_text(MODULE.format(folders=folders))
    return root


@pytest.mark.parametrize(("binding", "used"), [("auto", "import migraphx"), ("c", "libmigraphx_c")])
def test_the_module_is_preferred_unless_the_c_library_is_forced(
    root_with_module, tmp_path, binding, used
):
    section = {"target": "ref", "binding": binding, "root": "root"}
    assert make_target(tmp_path, "migraphx", section).probe().details["binding"] == used
    assert (root_with_module / "lib/imported").exists() == (binding == "auto")


def test_a_forced_module_does_not_give_way_to_the_c_library(root_with_module, tmp_path):
    (root_with_module / "lib/migraphx.py").write_text("")
    section = {"target": "ref", "binding": "python"}
    with pytest.raises(UnfitError, match="the Python module: what is found as migraphx is not it"):
        make_target(tmp_path, "migraphx", section, root=root_with_module).probe()


def test_the_worker_runs_behind_a_launcher_under_a_python_with_no_packages(installation, tmp_path):
    python = tmp_path / "python"
    bare = " ".join([*installation.loader, sys.executable, "-I", "-S"])
    python.write_text(f'#!/bin/sh\necho "$MARK" > {tmp_path}/mark\nexec {bare} "$@"\n')
    python.chmod(0o755)
    section = {"target": "ref", "int8": True, "launcher": ["env", "-i"], "python": str(python)}
    target = make_target(
        tmp_path, "migraphx", section, root=installation.root, environment={"MARK": "passed on"}
    )
    assert target.test(embedding_case(tmp_path / "case")).extent == "verified"
    assert (tmp_path / "mark").read_text() == "passed on\n"


@pytest.mark.parametrize(
    ("launcher", "message"), [("no-such-launcher", "cannot start"), ("false", "did not start")]
)
def test_a_broken_launcher_is_unfit(tmp_path, launcher, message):
    with pytest.raises(UnfitError, match=message):
        make_target(tmp_path, "migraphx", {"target": "ref", "launcher": [launcher]}).probe()


@pytest.mark.slow
def test_a_broken_install_stops_the_run_and_says_how_to_get_one(mlassay, tmp_path):
    case, root = relu_case(tmp_path / "case"), fake_root(tmp_path / "build")
    configs = "--config-files", "migraphx_ref_default"
    done = mlassay("run", case.folder, "--migraphx-root", root, *configs)
    assert done.code == 4
    assert "MIGraphX is missing" in done.output
    assert "make migraphx" in done.output


def test_a_given_root_comes_before_rocm_and_must_hold_migraphx(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(chosen := fake_root(tmp_path / "rocm")))
    build = fake_root(tmp_path / "build")
    assert find_installation(REF, None, Path()).root == chosen
    assert find_installation(REF, build, Path()).root == build
    with pytest.raises(UnfitError, match="holds no MIGraphX"):
        find_installation(REF, tmp_path, Path())


def test_without_the_gpu_the_config_is_refused(installation, tmp_path):
    hidden = {"HIP_VISIBLE_DEVICES": "-1"}
    section = {"target": "gpu", "chip": "gfx90a"}
    with pytest.raises(UnfitError, match=r"no AMD GPU \(gfx90a\) is present"):
        make_target(tmp_path, "migraphx", section, environment=hidden).probe()


def test_a_gpu_is_named_and_must_be_the_configs_chip(monkeypatch):
    def properties(buffer, _index):
        buffer.raw = b"AMD Instinct MI250X".ljust(1160, b"\0") + b"gfx90a:sramecc+:xnack-"

    def version(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = 60443484

    library = SimpleNamespace(
        hipGetErrorName=SimpleNamespace(),
        hipGetDeviceCount=lambda _count: 0,
        hipGetDevicePropertiesR0600=properties,
        hipRuntimeGetVersion=version,
    )
    monkeypatch.setattr(rocm, "load_library", lambda *_: library)
    gpu = rocm.find_gpu([])
    assert gpu_and_driver(gpu, "gfx90a") == ("AMD Instinct MI250X, gfx90a", "HIP 6.4")
    with pytest.raises(NoDeviceError, match="is for gfx942, but the GPU is AMD Instinct MI250X"):
        gpu_and_driver(gpu, "gfx942")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"fp16": True, "bf16": True}, "only one of"),
        ({"calibration": {"samples": 2}}, "'calibration' has no effect without 'int8'"),
        ({"chip": "gfx90a"}, "'chip' has no effect"),
        ({"int8": True, "int8_operators": ["add"]}, "'convolution' or 'dot'"),
        ({"fastmath": False}, "did you mean 'fast_math'"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(tmp_path, section, message):
    with pytest.raises(BadFileError, match=message):
        load_config(write_section(tmp_path, "migraphx", {"target": "ref", **section}))
