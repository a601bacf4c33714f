"""Reproducers as `migraphx-driver` commands, on the real driver."""

import numpy as np
import pytest
from onnx import helper

from backends.onnx_support import X, write_onnx_case, write_section
from support import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("installation")]


@pytest.fixture
def report_on(command, tmp_path):
    def reproduce(case, **section):
        config = write_section(tmp_path, "migraphx", {"target": "ref", **section})
        done = command("repro", case, "--to", "out", "--config-files", config)
        assert done.code == 0, done.out
        report = (tmp_path / "out/report.md").read_text()
        assert ("driver.sh" in report) == (tmp_path / "out/driver.sh").exists()
        return report

    return reproduce


def test_a_refusal_is_a_compile_command(report_on, tmp_path):
    nodes, inputs = [helper.make_node("Trilu", ["x", "k"], ["y"])], {"x": X, "k": np.array(1)}
    case = write_onnx_case(tmp_path / "case", nodes, inputs, {"y": np.triu(X, 1)})
    assert "migraphx-driver compile model.onnx" in report_on(case.folder)
    assert str(tmp_path) not in (tmp_path / "out/driver.sh").read_text()


def test_a_program_that_cannot_be_loaded_is_saved_and_run(report_on):
    case = CHECKOUT / "suites/quantization/matmul_integer/int8_int8_no_zero_points"
    assert "migraphx-driver run out/program.mxr" in report_on(case)


def test_no_command_is_given_for_a_failure_that_the_driver_does_not_show(report_on, tmp_path):
    """Only the case's reference disagrees, which the driver never reads."""
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X}, {"y": X})
    assert "migraphx-driver" not in report_on(case.folder, fp16=True)
