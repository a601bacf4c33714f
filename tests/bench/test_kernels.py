"""Kernels from the real compiler, through `kernels`, the gate, `compare`, bundles and `bisect`."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from kernel_samples import GFX90A, SPILLING, SQUARES, matmuls
from mlassay.backends.iree.timing import BenchmarkReport
from mlassay.backends.iree.tools import COMPILER, find_tool, runtime_build
from mlassay.bench import benchmarking
from mlassay.bench.results import read_run
from mlassay.storage.cache import Cache
from support import CHECKOUT, write_case, write_config, write_faulty_tools

NAME = "main_dispatch_0_matmul_154x128x32_f16xf16xf32"
HIP = {"config_name": "gfx90a", "iree_run_module_flags": ["--device=hip"]}
QUICKEST = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"]
BENCH = ("bench", "case", "--skip-all-runs", "--baselines", "baselines")

# It sets the workgroups of each operation that is named MATCH to SIZE threads.
SPEC = """
module @spec attributes {transform.with_named_sequence} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> !transform.any_op {
    transform.match.operation_name %op ["MATCH"] : !transform.any_op
    transform.yield %op : !transform.any_op
  }
  transform.named_sequence @set(%op: !transform.any_op {transform.readonly}) {
    %info = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{workgroup = [SIZE], thread = [1]}>,
      translation_info = #iree_codegen.translation_info<
        pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [SIZE, 1, 1] subgroup_size = 64>
    > -> !transform.any_param
    transform.annotate %op "compilation_info" = %info : !transform.any_op, !transform.any_param
    transform.yield
  }
  transform.named_sequence @tune(%root: !transform.any_op {transform.consumed})
      -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    %tuned = transform.foreach_match in %root @match -> @set
      : (!transform.any_op) -> !transform.any_op
    transform.yield %tuned : !transform.any_op
  }
}
"""


def write_two_matmuls(case):
    """The one in i8 is too small to be tiled."""
    source = matmuls(("f32", "f32"), ("i8", "i32"), rows=512, columns=4, depth=4)
    (case / "model.mlir").write_text(source.replace("512x4xi", "1x4xi"))
    shapes = ("512x4xf32", "4x4xf32", "1x4xi8", "4x4xi8")
    (case / "run_module_io_flags.txt").write_text("".join(f"--input={x}=1\n" for x in shapes))


@pytest.fixture
def amd(tmp_path):
    source = matmuls(("f16", "f32"), rows=154, columns=128, depth=32)
    write_case(tmp_path / "case", "", source)
    write_config(tmp_path / "old.json", iree_compile_flags=GFX90A, **HIP)
    flags = [*GFX90A, SPILLING, "--iree-opt-const-eval=false"]
    write_config(tmp_path / "new.json", iree_compile_flags=flags, **HIP)


@pytest.fixture
def cpu(tmp_path):
    write_case(tmp_path / "case")
    write_config(tmp_path / "cpu.json")


@pytest.mark.slow
def test_kernels_are_listed_and_held_against_another_config(command, amd):
    listed = command("kernels", "case", "--config-files", "new.json")
    assert "1 kernel, 1 launched per call, 1 spilling, 1 without matrix cores" in listed.out
    against = ("kernels", "case", "--config-files", "new.json", "--against-config", "old.json")
    assert "f16 -> NONE" in command(*against).out
    (change,) = json.loads(command(*against, "--json").out)["changes"]
    assert (change["change"], change["new"]["name"]) == ("changed", NAME)
    assert change["old"]["vector_spills"] == 0 < change["new"]["vector_spills"]
    assert change["old"]["scratch_bytes"] == 0 < change["new"]["scratch_bytes"]


@pytest.mark.slow
def test_the_gate_and_a_comparison_name_the_kernel_that_got_worse(command, amd, tmp_path):
    command(*BENCH, "--config-files", "old.json", "--update-baseline", "--results-file", "a.json")
    gated = command(*BENCH, "--config-files", "new.json", "--results-file", "b.json")
    compared = command("compare", "a.json", "b.json")
    for done in (gated, compared):
        assert done.code == 1
        assert "Without matrix cores: 1, and 0 before." in done.out
        assert NAME in done.out.partition("Spills: ")[2]
    assert command(*BENCH, "--config-files", "new.json", "--against-config", "old.json").code == 1
    assert "Unchanged: 1 compiled only" in command("compare", "a.json", "a.json").out
    lines = (tmp_path / "baselines/gfx90a/compile-only.json").read_text().splitlines()
    assert [NAME in line for line in lines if "vector_spills" in line] == [True]


@pytest.mark.slow
def test_a_flag_is_held_against_its_config_and_the_red_row_leads_to_the_code(
    command, amd, tmp_path
):
    flagged = (*BENCH, "--config-files", "old.json", f"--compile-flag={SPILLING}")
    assert "put it in the config" in command(*flagged, "--update-baseline").err
    compared = command(*flagged, "--against-config", "old.json")
    assert compared.code == 1
    done = command(*shlex.split(re.search(r"^mlassay (kernels .*)", compared.out, re.M)[1]))
    assert "f16 → NONE" in done.out
    old, new = ((tmp_path / f"kernel/{side}/assembly.s").read_text() for side in ("old", "new"))
    assert ("v_mfma" in old, "v_mfma" in new) == (True, False)
    diff = (tmp_path / "kernel/changes.diff").read_text()
    assert re.findall(r"^\+\+\+ new/(.*)", diff, re.M) == ["configured.mlir", "assembly.s"]


@pytest.mark.slow
def test_a_suite_is_listed_and_one_kernels_benchmark_runs_alone(command, tmp_path):
    write_case(tmp_path / "suite/one")
    write_two_matmuls(write_case(tmp_path / "suite/two"))
    config = ("--config-files", write_config(tmp_path / "cpu.json"))
    listings = json.loads(command("kernels", "suite", *config, "--json").out)
    assert [len(listing["kernels"]) for listing in listings] == [1, 2]
    picking = ("kernels", "suite/two", *config, "--to", "k", "--kernel")
    assert "2 kernels have 'matmul'" in command(*picking, "matmul").err
    command(*picking, "i8")
    for name in ("source.mlir", "configured.mlir", "assembly.s"):
        text = (tmp_path / "k" / name).read_text()
        assert ("dispatch_1" in text, "dispatch_0" in text) == (True, False)
    ran = subprocess.run(["sh", tmp_path / "k/benchmark.sh"], capture_output=True, check=True)
    assert b"dispatch_1_matmul" in ran.stdout
    assert "is not an empty folder" in command(*picking, "i8").err


def test_a_flag_that_no_compiler_would_get_is_refused(command, cpu):
    done = command("kernels", "case", "--config-files", "pytorch_cpu_eager", "--compile-flag=-O3")
    assert (done.code, "takes no --compile-flag" in done.err) == (4, True)


@pytest.mark.slow
def test_what_a_tuning_spec_sets_is_seen_and_gated(command, tmp_path):
    write_case(tmp_path / "case", "", SQUARES)
    write_config(tmp_path / "c.json", iree_compile_flags=GFX90A, tuning_spec="spec.mlir", **HIP)

    def gate(match, size, *options):
        (tmp_path / "spec.mlir").write_text(SPEC.replace("MATCH", match).replace("SIZE", size))
        return command(*BENCH, "--config-files", "c.json", "--summary-file", "s.md", *options)

    gate("linalg.generic", "128", "--update-baseline")
    same = gate("linalg.generic", "128")
    assert "1 benchmark: 1 unchanged" in same.out
    assert "compile cost not judged (from the cache)" in same.out
    wider = gate("linalg.generic", "256")
    assert "1 changed, not yet timed" in wider.out
    assert "Workgroup 128x1x1 → 256x1x1; Hash " in wider.out
    assert "matches none" not in (tmp_path / "s.md").read_text()
    missed = gate("linalg.matmul", "128")
    assert (missed.code, "Tuned kernels: 0, and 1 before." in missed.out) == (1, True)
    assert "the tuning spec matches none of its kernels" in (tmp_path / "s.md").read_text()


@pytest.mark.slow
def test_a_benchmark_that_iree_dumped_has_the_models_kernel(command, amd, tmp_path):
    dump = "--iree-hal-dump-executable-benchmarks-to=dump"
    argv = [find_tool(COMPILER, None), "case/model.mlir", *GFX90A, dump, "-o", "module"]
    subprocess.run(argv, cwd=tmp_path, check=True)
    (file,) = (tmp_path / "dump").iterdir()
    dumped, whole = (
        json.loads(command("kernels", source, "--config-files", "old.json", "--json").out)
        for source in (file, "case")
    )
    assert dumped["kernels"] == whole["kernels"]
    assert dumped["kernels"][0]["code_hash"]


def test_a_compiler_that_lacks_our_pass_still_compiles(command, cpu, tmp_path):
    write_config(tmp_path / "cpu.json", iree_compile_flags=QUICKEST)
    rename = 'for a; do shift; set -- "$@" "$(echo "$a" | sed s/iree-hal-configure/gone/)"; done'
    tools = write_faulty_tools(tmp_path / "tools", compiler=rename)
    listing = ("kernels", "case", "--config-files", "cpu.json")
    assert "Pipeline" in command(*listing).out
    done = command(*listing, "--iree-bin-dir", tools)
    assert (done.code, "Pipeline" in done.out) == (0, False)


def test_a_runtime_is_known_by_the_libraries_that_it_loads_too(tmp_path):
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        library = next(line.split()[-1] for line in maps if "/libm.so" in line)
    preloading = {"LD_PRELOAD": str(copy := shutil.copy(library, tmp_path / "libiree.so"))}
    tool, cache = find_tool("iree-run-module", None), Cache(tmp_path / "cache")
    before = runtime_build(tool, cache, preloading)
    assert runtime_build(tool, cache, preloading) == before
    copy.write_bytes(copy.read_bytes() + b"rebuilt")
    assert runtime_build(tool, cache, preloading).digests != before.digests


@pytest.mark.slow
def test_the_flag_behind_the_spills_is_found(mlassay, amd):
    configs = ("--config-files", "new.json", "old.json")
    done = mlassay("bisect", "flags", "case", *configs, "--by", "spills")
    assert done.output.endswith(f"worse in spills:\n  add {SPILLING}\n")
    assert NAME in done.output


def test_a_bundle_keeps_the_kernels_but_not_the_compile_cost(command, amd, tmp_path):
    config = ("--config-files", "old.json")
    command(*BENCH, *config, "--write-bundle", "bundle", "--results-file", "a.json")
    command(*BENCH, *config, "--bundle", "bundle", "--results-file", "b.json")
    made, loaded = (read_run(tmp_path / f).benchmarks[0].record for f in ("a.json", "b.json"))
    assert loaded.kernels == made.kernels
    assert loaded.kernels[0].matrix_instructions["f16"] > 0
    assert "compile_cpu_seconds" not in loaded.figures


@pytest.mark.slow
def test_each_kernel_is_timed_alone_from_a_bundle(command, cpu, tmp_path):
    write_two_matmuls(tmp_path / "case")
    config = ("--config-files", "cpu.json")
    timed = ("kernels", "case", *config, "--time-kernels", "--bundle", "b", "--budget", "0.05")
    command(*BENCH, *config, "--write-bundle", "b")
    assert "write it with --time-kernels" in command(*timed).err
    command(*BENCH, *config, "--write-bundle", "b", "--time-kernels")
    listing = json.loads(command(*timed, "--json").out)
    assert set(listing["kernels_ms"]) == {kernel["name"] for kernel in listing["kernels"]}
    assert len(listing["kernels_ms"]) == 2
    assert "TFLOP/s" in command(*timed).out


@pytest.mark.slow
def test_a_slower_compile_is_red_only_if_it_stays_slower(command, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarking, "_MOST_RECOMPILES", 1)
    for name in ("once", "always"):
        write_case(tmp_path / "case" / name, "", f"{SQUARES}// {name}")
    spin = f"{sys.executable} -IS -c 'import time\nwhile time.process_time() < 0.7: pass'"
    slow = f'if grep -q always model.mlir || mkdir "$0.once" 2>/dev/null; then {spin}; fi'
    tools = write_faulty_tools(tmp_path / "tools", compiler=slow)
    sides = ("--iree-bin-dir", tools, "--against-iree-bin-dir", find_tool(COMPILER, None).parent)
    config = write_config(tmp_path / "c.json", iree_compile_flags=QUICKEST)
    done = command(*BENCH, "--config-files", config, *sides, "--results-file", "r.json")
    assert (done.code, re.findall(r"(\w+) \| ❌ compile-time \+", done.out)) == (1, ["always"])
    always, once = (benchmark.record for benchmark in read_run(tmp_path / "r.json").benchmarks)
    assert 2 * once.figures["compile_cpu_seconds"] < always.figures["compile_cpu_seconds"]


@pytest.mark.slow
def test_builds_within_the_checkout_are_named_by_relative_paths(command, tmp_path):
    write_case(tmp_path / "case")
    tools = write_faulty_tools(tmp_path / "tools")
    config = write_config(tmp_path / "c.json", iree_compile_flags=QUICKEST)
    command(*BENCH, "--config-files", config, "--iree-bin-dir", tools, "--results-file", "r.json")
    (benchmark,) = read_run(tmp_path / "r.json").benchmarks
    assert benchmark.kernels_command.endswith(" --iree-bin-dir tools")
    assert benchmark.against_build == "--against-iree-bin-dir tools"


@pytest.mark.slow
def test_a_lost_dispatch_count_is_an_error(command, cpu, tmp_path):
    write_config(tmp_path / "cpu.json", iree_compile_flags=QUICKEST)
    command(*BENCH, "--config-files", "cpu.json", "--update-baseline")
    mute = 'for a; do shift; case $a in *statistics*) ;; *) set -- "$@" "$a";; esac; done'
    tools = write_faulty_tools(tmp_path / "tools", compiler=mute)
    done = command(*BENCH, "--config-files", "cpu.json", "--iree-bin-dir", tools)
    assert (done.code, "no figure for dispatches" in done.out) == (1, True)


@pytest.mark.slow
def test_size_with_weights_counts_those_that_lie_outside_the_binary(command, tmp_path):
    case = CHECKOUT / "suites/sdxl/blocks/group_norm"
    write_config(tmp_path / "cpu.json")
    command("bench", case, "--skip-all-runs", "--config-files", "cpu.json", "--results-file", "r")
    figures = read_run(tmp_path / "r").benchmarks[0].record.figures
    parameters = json.loads((case / "unet.parameters.json").read_text())["parameters"]
    weights = sum(2 * length for parameter in parameters for length in parameter["shape"])
    assert figures["bytes_with_weights"] == figures["binary_bytes"] + weights


@pytest.mark.slow
def test_a_changed_kernel_is_timed_on_both_sides_where_the_driver_cannot_profile(
    command, cpu, tmp_path, monkeypatch
):
    monkeypatch.setattr(BenchmarkReport, "kernels_ms", {})  # As on HIP and CUDA.
    write_two_matmuls(tmp_path / "case")
    flag = "--compile-flag=--iree-llvmcpu-distribution-size=16"
    files = ("--results-file", "new.json", "--against-results-file", "old.json")
    sides = ("--config-files", "cpu.json", "--against-config", "cpu.json", flag)
    done = command("bench", "case", *sides, *files, "--budget", "0.05")
    for side in ("old.json", "new.json"):
        (benchmark,) = read_run(tmp_path / side).benchmarks
        (name,) = benchmark.kernels_ms
        assert name.endswith("f32")
    assert re.search(rf"\| {name} \| [\d.]+ ms \| [\d.]+ ms \|", done.out)
