import os
from pathlib import Path

import pytest

from backends.onnx_support import make_target
from mlassay.backends.migraphx.config import MigraphxOptions
from mlassay.backends.migraphx.installation import HOW_TO_GET, find_installation


@pytest.fixture(scope="session")
def installation():
    found = find_installation(MigraphxOptions(target="ref"), None, Path())
    if found.c_library is None:
        stop = pytest.fail if os.environ.get("MLASSAY_REQUIRE_MIGRAPHX") == "1" else pytest.skip
        stop(f"MIGraphX is missing. {HOW_TO_GET}")
    return found


@pytest.fixture
def ref(installation, tmp_path):
    """Make a target for `ref` with these further options."""

    def make(options=None, environment=None, **section):
        section = {"target": "ref", **section}
        return make_target(
            tmp_path, "migraphx", section, options=options, environment=environment or {}
        )

    return make
