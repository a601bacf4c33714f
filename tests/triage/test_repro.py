import json
import os
import shutil
import subprocess
import sys
import venv

import numpy as np
import pytest

from backends.migraphx.conftest import installation  # noqa: F401
from harness import run_cases
from mlassay.backends import interface as kit
from mlassay.cli.main import main
from support import CHECKOUT, HANG, write_case, write_config, write_faulty_tools
from triage.faults import GFX90A, SPARSE_MFMA, write_linears, write_ort_config

REPRO = ("repro", "case", "--to", "out", "--config-files", "c.json")
IDENTITY = "func.func @main(%x: {0}) -> {0} {{\n  return %x : {0}\n}}\n"


def run_elsewhere(done, tmp_path):
    """Run the script from another place, with the case gone."""
    assert done.code == 0, done.output
    shutil.rmtree(tmp_path / "case")
    moved = (tmp_path / "out").rename(tmp_path / "it's moved")
    assert os.environ["MLASSAY_CACHE"] not in (moved / "repro.sh").read_text()
    assert sys.prefix not in (moved / "repro.sh").read_text()
    return moved, run_script(moved, os.path.relpath(sys.executable))


def run_script(folder, python):
    """As for someone who has activated no virtual environment."""
    environment = {"PATH": os.defpath, "PYTHON": str(python)}
    return subprocess.run([folder / "repro.sh"], env=environment, capture_output=True, text=True)


def bare_python(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


@pytest.mark.slow
def test_a_compile_failure_goes_with_its_tuning_spec_versions_and_ir(command, tmp_path):
    write_linears(tmp_path / "case", [128, 32], np.float16)
    shutil.copy(CHECKOUT / "tests/backends/iree/matmul_spec.mlir", tmp_path / "spec.mlir")
    write_config(tmp_path / "c.json", iree_compile_flags=GFX90A, tuning_spec="spec.mlir")
    done = command(*REPRO, "--skip-all-runs", "--dump-ir")
    (tmp_path / "spec.mlir").unlink()
    assert len(list(tmp_path.glob("out/ir/*.mlir"))) > 5
    folder, script = run_elsewhere(done, tmp_path)
    assert (script.returncode != 0, SPARSE_MFMA in script.stderr) == (True, True)
    assert "iree-base-compiler==3." in (folder / "requirements.txt").read_text()
    assert SPARSE_MFMA in (folder / "report.md").read_text().splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [("f32", "@x.bin", "1 1"), ("bf16", "1 2", "1 3"), ("i8", "1 -56", "1 2")],
)
def test_wrong_numbers_fail_the_script_until_they_are_right(
    command, tmp_path, kind, given, expected
):
    flags = f"--input=2x{kind}={given}\n--expected_output=2x{kind}={expected}"
    write_case(tmp_path / "case", flags, IDENTITY.format(f"tensor<2x{kind}>"))
    np.array([1, np.nan], np.float32).tofile(tmp_path / "case/x.bin")
    write_config(tmp_path / "c.json", expected_run_failures=["case"])
    folder, script = run_elsewhere(command(*REPRO), tmp_path)
    assert (script.returncode, "1 of 2" in script.stdout) == (1, True)
    reference = np.load(path := folder / "references/output_0.npy")
    reference[1] = {"f32": np.nan, "bf16": 2, "i8": -56}[kind]
    np.save(path, reference)
    assert subprocess.run([sys.executable, "compare.py"], cwd=folder).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("stack", ["onnxruntime", "migraphx"])
def test_the_other_stacks_are_replayed_with_their_quantization(
    command, tmp_path, request, stack, int8
):
    tolerances = {"f32": {"atol": 1e-5}, "int8": {"atol": 1e-5}}
    write_linears(tmp_path / "case", [16, 16, 8], planted="w1", tolerances=tolerances)
    if stack == "migraphx":
        request.getfixturevalue("installation")
        config = {"config_name": "ref", "migraphx": {"target": "ref", "int8": int8}}
        (tmp_path / "c.json").write_text(json.dumps(config))
    else:
        write_ort_config(tmp_path / "c.json", **({"int8": {}} if int8 else {}))
    (error,) = run_cases(tmp_path / "case", tmp_path / "c.json")[0].outputs
    folder, script = run_elsewhere(command(*REPRO, "--dump-ir"), tmp_path)
    assert f"relative L2 error {error.relative_l2:.3g}" in script.stdout
    assert any(file.stat().st_size for file in (folder / "ir").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "lacking"),
    [("onnxruntime_cpu_default", "the package onnxruntime"), ("iree_cpu_default", "numpy")],
)
def test_a_python_that_lacks_a_package_is_told_from_the_failure(
    command, tmp_path, monkeypatch, config, lacking
):
    monkeypatch.setenv("PATH", os.defpath)
    write_linears(tmp_path / "case", [16, 8], planted="w0")
    assert command(*REPRO[:-1], config).code == 0
    script = run_script(tmp_path / "out", bare_python(tmp_path / "bare"))
    assert (script.returncode, script.stdout) == (125, "")
    assert lacking in script.stderr


@pytest.mark.slow
def test_the_configs_own_python_is_used_only_where_it_exists(command, tmp_path):
    write_linears(tmp_path / "case", [16, 8], planted="w0")
    own = tmp_path / "own-python"
    own.write_text(f'#!/bin/sh\necho "own Python" >&2\nexec "{sys.executable}" "$@"\n')
    own.chmod(0o755)
    write_ort_config(tmp_path / "c.json", python=str(own))
    folder, script = run_elsewhere(command(*REPRO), tmp_path)
    assert ("own Python" in script.stderr, "wrong numbers" in script.stdout) == (True, True)
    own.unlink()
    assert "wrong numbers" in run_script(folder, sys.executable).stdout


@pytest.mark.slow
def test_large_weights_are_named_and_not_copied(tmp_path, monkeypatch):
    shutil.copytree(CHECKOUT / "suites/sdxl/blocks/group_norm", tmp_path / "case")
    np.save(path := tmp_path / "case/seeded.output.npy", 2 * np.load(path))
    monkeypatch.setattr(kit, "LARGEST_COPIED", 100)
    assert main(["repro", str(tmp_path / "case"), "--to", str(tmp_path / "out")]) == 0
    assert not list(tmp_path.glob("out/**/*.safetensors"))
    assert "| weights/unet.safetensors |" in (tmp_path / "out/report.md").read_text()


@pytest.mark.slow
def test_a_bare_number_is_compared_as_the_test_compares_it(command, tmp_path):
    write_case(
        tmp_path / "case", "--input=f32=2\n--expected_output=3.0", IDENTITY.format("tensor<f32>")
    )
    write_config(tmp_path / "c.json")
    assert "wrong numbers: 1 of 1" in run_elsewhere(command(*REPRO), tmp_path)[1].stdout


@pytest.mark.slow
def test_a_hang_is_reproduced(mlassay, tmp_path):
    write_case(tmp_path / "case", "--input=1", HANG)
    write_config(tmp_path / "c.json")
    mlassay("run", "case", "--config-files", "c.json", "--skip-all-runs")
    assert mlassay(*REPRO, "--timeout=4").code == 0
    assert "was stopped after 4 s" in (tmp_path / "out/report.md").read_text()


def test_a_failure_that_does_not_come_again_is_not_called_reproduced(command, tmp_path):
    write_case(tmp_path / "case")
    write_config(tmp_path / "c.json")
    write_faulty_tools(tmp_path / "bin", runtime="[ $calls = 1 ] && kill -SEGV $$; exit 1")
    done = command(*REPRO, "--iree-bin-dir", "bin")
    assert (done.code, "does NOT fail" in done.output) == (1, True)
    assert "did not fail in the same way" in (tmp_path / "out/report.md").read_text()
    done = command("repro", "case", "--config-files", "c.json")
    assert (done.code, "does not fail here" in done.output) == (1, True)


@pytest.mark.slow
def test_triage_and_its_reproducer_have_the_repeats_and_variables_of_the_run(
    mlassay, tmp_path, monkeypatch
):
    write_case(tmp_path / "case")
    write_config(tmp_path / "c.json")
    wrong_input = 'for a; do shift; set -- "$@" "$(echo "$a" | sed "s/=-1/=-9/")"; done'
    fault = f'[ "$IREE_RACE" ] && [ $((calls % 3)) = 2 ] && {wrong_input}'
    tools = ["--iree-bin-dir", write_faulty_tools(tmp_path / "bin", runtime=fault)]
    options = [*tools, "--config-files=c.json", "--repeat=3"]
    monkeypatch.setenv("IREE_RACE", "on")
    assert mlassay("run", "case", *options).code == 1
    monkeypatch.delenv("IREE_RACE")
    (tmp_path / "bin/iree-run-module.count").unlink()
    assert mlassay("triage", "results.json", *tools, "--releases=0").code == 0
    assert "repro.sh fails in the same way" in (tmp_path / "triage/report.md").read_text()
    assert "export IREE_RACE=on" in (tmp_path / "triage/cause-1/repro/repro.sh").read_text()
