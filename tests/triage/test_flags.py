import numpy as np
import pytest

from backends.onnx_support import IDS, X, embedding_case
from support import CPU_FLAGS, write_case, write_config
from triage.faults import (
    APPROXIMATE,
    GFX90A,
    SPARSE_MFMA,
    write_gelu,
    write_linears,
    write_ort_config,
)

pytestmark = pytest.mark.slow

FLAGS = ("bisect", "flags", "case", "--config-files", "a.json", "b.json")
AVOIDS_IT = "--iree-codegen-llvmgpu-use-tile-and-fuse-matmul=false"
HARMLESS = [
    "--iree-opt-const-eval=false",
    "--iree-opt-outer-dim-concat=true",
    "--iree-vm-target-truncate-unsupported-floats",
    "--iree-llvmgpu-prefetch-num-stages=2",
    "--iree-opt-data-tiling=false",
    "--iree-codegen-llvmgpu-use-igemm=false",
    "--iree-opt-strip-assertions=true",
    "--iree-vm-bytecode-module-strip-source-map=true",
]


def changes(done):
    assert done.code == 0, done.output
    return [line.strip() for line in done.output.partition(" fail:\n")[2].splitlines()]


def test_one_of_nine_flags_decides_the_sparse_mfma_failure(mlassay, tmp_path):
    write_linears(tmp_path / "case", [128, 32], np.float16)
    run = {"iree_run_module_flags": ["--device=hip"]}
    write_config(tmp_path / "a.json", iree_compile_flags=GFX90A, **run)
    tuned = [*GFX90A, *HARMLESS[:5], AVOIDS_IT, *HARMLESS[5:]]
    write_config(tmp_path / "b.json", iree_compile_flags=tuned, **run)
    done = mlassay(*FLAGS, "--skip-all-runs")
    assert changes(done) == [f"remove {AVOIDS_IT}"]
    assert SPARSE_MFMA in done.output
    assert "1 of 9 differences" in done.output


def test_two_settings_that_fail_only_together_are_both_found(mlassay, tmp_path):
    write_gelu(tmp_path / "case")
    write_ort_config(tmp_path / "a.json", graph_optimization="basic", threads=1)
    write_ort_config(tmp_path / "b.json", graph_optimization="all", threads=2, **APPROXIMATE)
    first, second = changes(mlassay(*FLAGS))
    assert first.endswith("graph_optimization=basic to onnxruntime.graph_optimization=all")
    assert second == "add onnxruntime.session_entries.optimization.enable_gelu_approximation=1"


@pytest.mark.parametrize("key", ["iree_compile_flags", "iree_run_module_flags"])
def test_a_rejected_flag_among_those_for_some_cases_is_found(mlassay, tmp_path, key):
    write_case(tmp_path / "case")
    write_config(tmp_path / "a.json", environment={"UNRELATED": "1"})
    write_config(tmp_path / "b.json", case_flags=[{key: ["--no-such-flag"]}])
    assert changes(mlassay(*FLAGS)) == ["add --no-such-flag"]


def test_with_nothing_to_explain_no_flag_is_blamed(mlassay, tmp_path):
    write_case(tmp_path / "case")
    write_config(tmp_path / "a.json")
    write_config(tmp_path / "b.json", iree_compile_flags=[*CPU_FLAGS, HARMLESS[0]])
    done = mlassay(*FLAGS)
    assert (done.code, done.output.splitlines()[-1]) == (1, "Both configs pass.")
    assert "two configs" in mlassay(*FLAGS[:-1]).output


def test_a_flag_that_fails_the_case_in_a_smaller_way_is_not_blamed(mlassay, tmp_path):
    case = embedding_case(
        tmp_path / "case", tolerances={"f32": {"atol": 1e-5}, "int8": {"atol": 1e-5}}
    )
    np.savez(tmp_path / "loud.npz", x=X * 1e3, ids=IDS)
    write_ort_config(tmp_path / "a.json")
    write_ort_config(tmp_path / "b.json", int8={}, calibration={"files": "loud.npz"})
    done = mlassay("bisect", "flags", case.folder, *FLAGS[3:])
    assert "loud.npz" in " ".join(changes(done))
    assert "wrong numbers, but with an error of 0.0" in done.output
