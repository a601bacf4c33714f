"""Keeping a stored run's results: what makes a test run again, and what is never kept."""

import json
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from mlassay.backends.interface import Toolchains
from mlassay.backends.iree.tools import find_tool
from mlassay.cases.case_file import Parameter, seeded_checksum
from mlassay.cases.walk import find_cases
from mlassay.config.configs import load_config
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.reuse import reusable_records
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import LOADED_CODE_DIGEST, Failure, Outcome, Results, write_results
from support import CHECKOUT, CPU_FLAGS, WRONG, write_case, write_config

FLAGS = "--input=@x.npy\n--parameters=w=w.safetensors\n--flagfile=more.txt\n"
MORE = "--expected_output=@y.npy\n--expected_f32_threshold=0.001\n"
X = np.float32([-1, 2, -3, 4])


@pytest.fixture(autouse=True)
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_case(tmp_path / "abs", FLAGS)
    (folder / "more.txt").write_text(MORE)
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", abs(X))
    save_file({"w": X}, folder / "w.safetensors")
    write_config(tmp_path / "cpu.json")


def run(stored=None, *, stack=None, folder="abs", **options):
    """`stack` holds what the probe is to have found otherwise, for a machine that is not here."""
    workspace = Workspace(RunOptions(**options))
    if stored:
        write_results(
            Path("old.json"), Results.unfinished().model_copy(update={"records": [stored]})
        )
        workspace.reusable = reusable_records(Path("old.json"))
    target = Target(load_config(Path("cpu.json").absolute()), workspace)
    (case,) = find_cases([Path(folder).absolute()], workspace.cache)
    target.stack = target.probe([case]).model_copy(update=stack)
    record = target.test(case)
    workspace.close(keep=False)
    return record


def configure(**keys):
    write_config(Path("cpu.json"), **keys)


def edit(name, old, new):
    path = Path("abs", name)
    path.write_text(path.read_text().replace(old, new))


def test_an_unchanged_test_keeps_its_result_in_another_checkout(monkeypatch):
    first = run()
    shutil.copytree(".", "../" + (other := f"{Path.cwd().name}-copy"))
    monkeypatch.chdir(f"../{other}")
    second = run(first)
    assert (first.reused_from, second.reused_from.runner) == (None, first.runner.name)
    assert (second.outcome, second.extent, second.outputs) == ("passed", "verified", first.outputs)
    assert all(step.cached for step in second.steps if step.stage == "run")
    assert run(second).reused_from == second.reused_from


CHANGES = {
    "program": lambda: edit("model.mlir", "math.absf %x", "arith.mulf %x, %x"),
    "input": lambda: np.save("abs/x.npy", -X),
    "reference": lambda: np.save("abs/y.npy", abs(X) + np.float32(1e-5)),
    "check in a flag file": lambda: edit("more.txt", "0.001", "0.002"),
    "flag in a flag file": lambda: edit("more.txt", "001\n", "001\n--task_worker_spin_us=1\n"),
    "parameters": lambda: save_file({"w": -X}, "abs/w.safetensors"),
    "run flag": lambda: configure(iree_run_module_flags=["--device=local-task"]),
    "compile flag": lambda: configure(iree_compile_flags=[*CPU_FLAGS, "--mlir-disable-threading"]),
    "config's environment": lambda: configure(environment={"A": "b"}),
    "option": lambda: {"toolchains": Toolchains({"--resident-runtime": "off"})},
    "driver": lambda: {"stack": {"driver": "another"}},
    "device": lambda: {"stack": {"device": "another"}},
    "repeats": lambda: {"repeat": 2},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_makes_the_test_run(change):
    first = run()
    again = run(first, **CHANGES[change]() or {})
    assert (again.reused_from, bool(again.outputs)) == (None, True)


NO_TUNING = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @tune(%root: !transform.any_op {transform.consumed})
      -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.yield %root : !transform.any_op
  }
}
"""


@pytest.mark.parametrize(
    ("keys", "text", "more"),
    [
        ({"tuning_spec": "named.mlir"}, NO_TUNING, "// The program stays the same."),
        (
            {"iree_run_module_flags": ["--device=local-sync", "--flagfile=named.txt"]},
            "--expected_rtol=0.001\n",
            "--task_worker_spin_us=1\n",
        ),
    ],
    ids=["spec", "flag file"],
)
def test_a_change_in_a_file_that_the_config_names_makes_the_test_run(keys, text, more):
    file = Path("named.mlir" if "tuning_spec" in keys else "abs/named.txt")
    file.write_text(text)
    configure(**keys)
    first = run()
    assert run(first).reused_from
    file.write_text(text + more)
    again = run(first)
    assert (again.reused_from, again.binary_sha256) == (None, first.binary_sha256)


def test_an_inherited_variable_makes_the_test_run(monkeypatch):
    first = run()
    monkeypatch.setenv("HSA_XNACK", "1")
    assert run(first).reused_from is None


def test_a_rebuilt_runtime_or_library_makes_the_test_run():
    Path("build").mkdir()
    Path("build/iree-compile").symlink_to(find_tool("iree-compile", None))
    runtime = shutil.copy(find_tool("iree-run-module", None), "build")
    library = shutil.copy(
        next(m.path for m in psutil.Process().memory_maps() if "/libm.so" in m.path), "build"
    )
    configure(environment={"LD_PRELOAD": str(Path(library).absolute())})
    build = {"toolchains": Toolchains({"--iree-bin-dir": Path("build").absolute()})}
    record = run(**build)
    assert run(record, **build).reused_from
    for file in (runtime, library):
        with Path(file).open("ab") as rebuilt:
            rebuilt.write(b"rebuilt")
        record = run(record, **build)
        assert (record.reused_from, record.outcome) == (None, "passed")


def test_another_compiler_that_gives_the_same_program_does_not():
    first = run()
    details = first.stack.details | {"compiler_sha256": "other"}
    assert run(first, stack={"compiler_version": "99", "details": details}).reused_from


def test_todays_lists_judge_a_kept_failure():
    Path("abs/run_module_io_flags.txt").write_text(WRONG)
    failed = run()
    configure(expected_run_failures=[{"case": "abs", "kind": "wrong output"}])
    excused = run(failed)
    assert (excused.outcome, bool(excused.reused_from)) == ("expected failure", True)
    configure()
    again = run(excused)
    assert (again.outcome, again.failure) == ("failed", failed.failure)
    configure(expected_run_failures=[{"case": "abs", "intermittent": True}])
    assert run(failed).reused_from is None


def test_what_may_not_repeat_is_never_kept():
    def failure(kind):
        return Failure(stage="run", kind=kind, cause="")

    first = run()
    unidentified = first.stack.model_copy(deep=True)
    del unidentified.details[LOADED_CODE_DIGEST]
    for stored in (
        {"failure": failure("timeout")},
        {"failure": failure("machine fault")},
        {"failure": failure("crash"), "outcome": Outcome.FAILED},
        {"failure": failure("diagnostic"), "outcome": Outcome.FAILED},
        {"retried_failures": [failure("crash")]},
        {"intermittent": True},
        {"stack": unidentified},
    ):
        assert run(first.model_copy(update=stored)).reused_from is None
    known = {"failure": failure("crash"), "outcome": Outcome.EXPECTED_FAILURE}
    assert run(first.model_copy(update=known)).reused_from


def test_a_kept_result_is_no_greener_than_a_run():
    compiled = run(skip_all_runs=True)
    assert run(compiled).reused_from is None
    assert run(run(), skip_all_runs=True).extent == "compiled"
    edit("more.txt", "0.001", "50")
    weak = run()
    assert (run(weak).extent, bool(run(weak).reused_from)) == ("ran unchecked", True)
    assert "--strict-checks refuses" in run(weak, strict_checks=True).failure.cause


def test_the_results_of_the_first_release_are_read_and_never_kept():
    assert reusable_records(CHECKOUT / "tests/interface/released/0.1/results.json") == {}


def test_weights_are_made_only_for_a_test_that_runs(shared_cache):
    def write(seed):
        weight = Parameter(name="reused", shape=(4,), dtype="f32", spread=1)
        manifest = {"seed": seed, "sha256": seeded_checksum((weight,), seed)}
        Path("own/w.json").write_text(json.dumps(manifest | {"parameters": [weight.model_dump()]}))

    def made():
        files = shared_cache.glob("*/weights/*/weights.safetensors")
        return [
            file for file in files if file.stat().st_size < 999 and b"reused" in file.read_bytes()
        ]

    shutil.copytree("abs", "own", ignore=shutil.ignore_patterns("*.txt"))
    tensor = {"shape": [4], "dtype": "f32"}
    output = {"name": "y", **tensor, "file": "y.npy", "tolerances": {"f32": {}}}
    document = {
        "file_format": "mlassay_case_v1",
        "modules": ["model.mlir"],
        "parameters": {"w": "w.json"},
        "inputs": [{"name": "x", **tensor, "file": "x.npy"}],
        "weights": {"seeded": {"outputs": [output]}},
    }
    Path("own/case.json").write_text(json.dumps(document))
    write(seed=1)
    first = run(folder="own")
    shutil.rmtree(made()[0].parent)
    assert (bool(run(first, folder="own").reused_from), made()) == (True, [])
    write(seed=2)
    other = run(first, folder="own")
    assert (other.reused_from, other.outcome, len(made())) == (None, "passed", 1)


@pytest.mark.slow
def test_workers_reuse_the_file_that_they_replace_and_history_leaves_that_out(mlassay, command):
    arguments = ["run", ".", "--config-files", "cpu.json"]
    mlassay(*arguments)
    write_case(Path("new"))
    done = mlassay(*arguments, "--reuse-results", "results.json", "-n1", "--summary-file", "s.md")
    assert {name for name, record in done.records.items() if record.reused_from} == {"abs"}
    summary = Path("s.md").read_text()
    assert "2 passed (2 verified); 1 reused" in summary
    assert "1 result reused from the run of 20" in summary
    printed = command("history", "add", "results.json", "--history", "history").out
    assert printed == "results.json: left out 1 reused result\nresults.json: added 1 result\n"
