import pytest

from backends.onnx_support import make_target


@pytest.fixture
def ort(tmp_path):
    """Make a target, by default for the CPU, with these further options."""

    def make(options=None, environment=None, **section):
        section = {"providers": ["CPUExecutionProvider"], **section}
        return make_target(
            tmp_path, "onnxruntime", section, options=options, environment=environment or {}
        )

    return make
