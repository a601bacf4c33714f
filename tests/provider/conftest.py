"""The real onnxruntime-migraphx wheel, over a stand-in for the GPU. Run `make test-provider`.

The provider and MIGraphX are real. HIP is stand_in/hip.c, and MIGraphX compiles for `ref` where
the provider asks for the GPU, so nothing here says how a GPU's kernels behave.
"""

import shlex
import subprocess
from pathlib import Path

import pytest

from backends.onnx_support import make_target
from gpu_host import write_kfd_nodes
from mlassay.backends.migraphx.installation import Installation, unpacked_root
from mlassay.backends.onnxruntime.providers import PROVIDER_PYTHON
from mlassay.config.configs import find_config, load_config

SOURCES = Path(__file__).with_name("stand_in")


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    """Return a folder for $ROCM_PATH. Its `python` runs the provider's Python over the stand-in."""
    root = tmp_path_factory.mktemp("rocm")
    (lib := root / "lib").mkdir()
    hip = ["-Wl,-soname,libamdhip64.so.7", "-Wl,--version-script=hip.map", "hip.c"]
    for name, arguments in {"libamdhip64.so.7": hip, "ref_target.so": ["ref_target.c"]}.items():
        command = ["cc", "-shared", "-fPIC", "-o", lib / name, *arguments]
        subprocess.run(command, cwd=SOURCES, check=True)
    debian = Installation(unpacked_root(), pinned=True)
    assert debian.loader, "these tests need Debian's MIGraphX: run 'make migraphx'"
    loader, option, folders = debian.loader
    command = [loader, option, f"{lib}:{folders}", "--preload", lib / "ref_target.so"]
    line = shlex.join(map(str, [*command, PROVIDER_PYTHON]))
    (root / "python").write_text(f'#!/bin/sh\nexec {line} "$@"\n')
    (root / "python").chmod(0o755)
    return root


@pytest.fixture
def provider(rocm, tmp_path, monkeypatch):
    """Make a target from a bundled config, on a host with two dies."""
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    write_kfd_nodes(tmp_path, monkeypatch, [90010, 90010])

    def make(config="onnxruntime_gfx90a_default", launcher=(), **provider_options):
        bundled = load_config(find_config(config)).settings.onnxruntime
        section = bundled.model_dump(exclude_unset=True) | {
            "python": str(rocm / "python"),
            "launcher": launcher,
            "provider_options": {bundled.providers[0]: provider_options},
        }
        return make_target(tmp_path, "onnxruntime", section)

    return make
