"""Finding HIP, with the real runtime and a library that only has to be opened."""

import shutil
from pathlib import Path

import psutil
import pytest

from harness import run_cases
from mlassay.errors import NoDeviceError
from support import write_case, write_config


def test_iree_opens_hip_in_rocm_path_even_under_its_versioned_name(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    mapped = [Path(region.path) for region in psutil.Process().memory_maps()]
    any_library = next(path for path in mapped if path.name.startswith("libm."))
    shutil.copy(any_library, tmp_path / "lib/libamdhip64.so.7")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.delenv("IREE_HIP_DYLIB_PATH", raising=False)
    config = write_config(tmp_path / "c.json", iree_run_module_flags=["--device=hip"])
    with pytest.raises(NoDeviceError, match=r"symbol 'hip\w+' not found"):
        run_cases(write_case(tmp_path / "case"), config)
