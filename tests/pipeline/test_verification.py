"""What counts as verified, and what a test that falls short of it says."""

from dataclasses import replace

import numpy as np
import pytest

from mlassay.cases.case import Invocation
from mlassay.cases.case_file import OutputSpec
from mlassay.numerics.compare import Reference
from mlassay.numerics.tolerance import Tolerance
from mlassay.pipeline.verification import why_unchecked
from support import ABS, write_case, write_config


def check(values, atol=1e-4, **more):
    values = np.array(values, np.float32)
    return Reference("y", values.shape, values.dtype, values, Tolerance(atol=atol), **more)


def reasons(*references, backend="iree"):
    return "; ".join(why_unchecked(Invocation(references=references), (backend,), "f32"))


@pytest.mark.parametrize("values", [[1, 2], [0, 0], [0, np.nan, -np.inf], [[1, 2], [2, 1]]])
def test_a_tight_check_verifies(values):
    assert reasons(check(values)) == ""


@pytest.mark.parametrize(
    ("references", "said"),
    [
        ([], "there is no reference"),
        ([None], "there is no reference"),
        ([check([1]), None], "output 1 has no reference"),
        ([check([1]), check([])], "'y': it is empty"),
        ([check([1, 2], atol=3)], "all zeros would pass"),
        ([check([1e-5, 2e-5])], "all zeros would pass"),
        ([check([1, 2], atol=0.2)], "a 5% scale would pass"),
        ([check([[9, 1], [1.1, 9]], atol=0.2)], "a transposed output would pass"),
    ],
)
def test_a_check_that_falls_short_says_how(references, said):
    assert said in reasons(*references)


def test_a_blind_spot_or_a_bare_sample_does_not_verify():
    blind = Tolerance(atol=1e-4, unchecked=("errors in row 3 are not detected",))
    assert reasons(replace(check([1, 2]), tolerance=blind)) == f"'y': {blind.unchecked[0]}"
    assert "1 element in 2" in reasons(replace(check([1, 2]), shape=(4,), sample_step=2))


def test_a_format_can_give_a_reason_of_its_own():
    invocation = Invocation(references=(check([1]),), unchecked=("every input is zero",))
    assert why_unchecked(invocation, ("iree",), "f32") == ["every input is zero"]


def test_a_recording_verifies_only_another_stack():
    recorded = replace(check([1, 2]), recorded_by="onnxruntime")
    assert "from onnxruntime alone" in reasons(recorded, backend="onnxruntime")
    assert reasons(recorded, backend="iree") == ""


@pytest.mark.parametrize(
    ("source", "stack"),
    [
        ("iree 3.14.0 alone, under iree_cpu_default. The same compiler is under test", "iree"),
        ("ONNX Runtime 1.32.0 in f64 alone, as --trust asked.", "onnxruntime"),
        ("PyTorch 2.13.0 in f32 alone. The model has no ONNX form that runs.", "pytorch"),
        ("ONNX Runtime 1.32.0, confirmed by ONNX's evaluator 1.20.", ""),
        ("The expected outputs, as given.", ""),
    ],
)
def test_a_recording_of_an_earlier_release_is_known_as_one(source, stack):
    stored = {"name": "y", "shape": [1], "dtype": "i32", "file": "y.npy", "source": source}
    assert OutputSpec.model_validate(stored).recorded_by == stack


@pytest.mark.slow
def test_an_unchecked_test_says_why_and_still_meets_the_lists(mlassay, tmp_path):
    loose = "--input=4xf32=-1 2 -3 4\n--expected_f32_threshold=5\n--expected_output=4xf32=1 2 3 "
    for name, last in {"loose": 4, "mended": 4, "listed": 40, "wrong": 40}.items():
        write_case(tmp_path / "suite" / name, f"{loose}{last}\n")
    write_config(tmp_path / "cpu.json", expected_run_failures=["mended", "listed"])
    done = mlassay("run", "suite", "--config-files", "cpu.json", "--summary-file", "summary.md")
    assert done.outcomes == {
        "loose": "passed",
        "mended": "unexpected pass",
        "listed": "expected failure",
        "wrong": "failed",
    }
    assert done.records["loose"].extent == "ran unchecked"
    assert "all zeros would pass" in done.output
    assert "all zeros would pass" in (tmp_path / "summary.md").read_text()


@pytest.mark.slow
def test_a_stack_does_not_verify_its_own_recording(mlassay, command, tmp_path):
    (tmp_path / "abs.mlir").write_text(ABS)
    np.save(tmp_path / "x.npy", np.float32([-1, 2, -3, 4]))
    np.save(tmp_path / "y.npy", np.float32([1, 2, 3, 4]))
    for name, given in {"recorded": [], "changed": [], "given": ["--expected", "y.npy"]}.items():
        assert not command("add", "abs.mlir", "--to", f"s/{name}", "--input", "x.npy", *given).code
    np.save(tmp_path / "s/changed/output_0.npy", np.float32([1, 2, 3, 5]))
    done = mlassay("run", "s", "--config-files", "iree_cpu_default")
    assert done.outcomes == {"recorded": "passed", "changed": "failed", "given": "passed"}
    assert done.records["given"].extent == "verified"
    assert done.records["recorded"].extent == "ran unchecked"
    assert "from iree alone" in done.records["recorded"].unchecked[0]
