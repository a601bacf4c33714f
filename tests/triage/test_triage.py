"""`mlassay triage`."""

import json
import re
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest
from packaging.version import Version

from harness import run_cases
from mlassay.records import Failure, OutputError, Results, write_results
from mlassay.text import markdown as md
from mlassay.triage import explaining
from mlassay.triage.explaining import group_by_cause, passes_of
from perf_samples import benchmark
from support import HANG, WRONG, write_case, write_config, write_faulty_tools
from triage.faults import GFX90A, SPARSE_MFMA, write_edited_block, write_linears, write_run

TRIAGE = ("triage", "results.json", "--releases=0")
REFUSE = "echo 'model.mlir:1:1: error: cannot tile this' >&2; exit 1"
AVOIDS_IT = "--iree-codegen-llvmgpu-use-tile-and-fuse-matmul=false"


def report_of(done, tmp_path):
    assert done.code == 0, done.output
    return (tmp_path / "triage/report.md").read_text()


@pytest.mark.slow
def test_a_compile_failure_and_a_wrong_result_are_both_explained(mlassay, tmp_path):
    linears = write_linears(tmp_path / "linears", [128, 32], np.float16)
    bad = write_config(tmp_path / "bad.json", config_name="bad", iree_compile_flags=GFX90A)
    good = write_config(tmp_path / "good.json", iree_compile_flags=[*GFX90A, AVOIDS_IT])
    records = [run_cases(linears, config, skip_all_runs=True)[0] for config in (bad, good)]
    records += run_cases(write_edited_block(tmp_path / "*edited*"), "iree_cpu_default")
    records += run_cases(write_case(tmp_path / "broken", "--input=@absent.npy"), "iree_cpu_default")
    write_run(tmp_path / "results.json", records)

    head, *causes = report_of(mlassay(*TRIAGE), tmp_path).split("\n### ")
    assert head == "## Triage: 3 red tests, 3 causes\n"
    wrong, refused, broken = causes
    assert "- \\*edited\\*/seeded" in wrong
    assert "torch.aten.sub.Tensor in conv_norm_out" in wrong
    assert SPARSE_MFMA in refused.splitlines()[0]
    assert "Gemm" in refused
    assert f"remove {AVOIDS_IT}" in refused
    assert "nothing to search" in broken
    for number, cause in enumerate((wrong, refused), 1):
        assert f"cause-{number}/repro/repro.sh fails in the same way" in cause
        assert (tmp_path / f"triage/cause-{number}/repro/report.md").exists()


def test_a_hang_keeps_its_deadline_and_the_budget_ends_a_search(mlassay, tmp_path):
    case = write_case(tmp_path / "case", "--input=1", HANG)
    run_cases(case, "iree_cpu_default", skip_all_runs=True)
    write_run(tmp_path / "results.json", run_cases(case, "iree_cpu_default", timeout=0.5))
    report = report_of(mlassay(*TRIAGE, "--budget=0.3"), tmp_path)
    assert "The budget ran out.\n\n```text\nmlassay repro case --config-files" in report
    assert re.search(r"iree_cpu_default --timeout \d\n", report)


def test_wrong_numbers_are_grouped_by_config_with_the_smallest_first(mlassay, tmp_path):
    (red,) = run_cases(write_case(tmp_path / "case", WRONG), "iree_cpu_default")
    sizes = [("large", "a", 9), ("other", "b", 1), ("small", "a", 2)]
    fields = ("case", "config", "dispatch_count")
    records = [red.model_copy(update=dict(zip(fields, row, strict=True))) for row in sizes]
    grouped = [[record.case for record in cause.records] for cause in group_by_cause(records)]
    assert grouped == [["small", "large"], ["other"]]

    write_run(
        tmp_path / "results.json", [records[0].model_copy(update={"case_folder": "/nowhere"})]
    )
    assert "/nowhere is not on this machine" in report_of(mlassay(*TRIAGE), tmp_path)
    write_run(tmp_path / "results.json", [])
    assert mlassay(*TRIAGE).code == 1


def test_an_unfinished_run_is_not_just_said_to_have_no_red_test(mlassay, tmp_path):
    write_results(tmp_path / "results.json", Results.unfinished("It was killed."))
    done = mlassay(*TRIAGE)
    assert done.code == 1
    assert "results.json is of an unfinished run: It was killed." in done.output


@pytest.mark.slow
def test_the_release_named_is_the_one_that_brought_this_failure(mlassay, tmp_path, monkeypatch):
    """The oldest release has another fault, which the next one mended."""
    write_case(tmp_path / "case")
    for name, fault in {"1.0": "kill -SEGV $$", "2.0": "", "new": REFUSE, "mended": ""}.items():
        write_faulty_tools(tmp_path / name, fault)
    monkeypatch.setattr(explaining, "published_releases", lambda _: [*map(Version, ("1.0", "2.0"))])
    monkeypatch.setattr(explaining, "install_release", lambda _, name, __: tmp_path / str(name))
    assert mlassay("run", "case", "--iree-bin-dir=new").code == 1
    report = report_of(mlassay("triage", "results.json", "--iree-bin-dir=new"), tmp_path)
    assert f"**Release.** It changed after 2.0, in {md.text(str(tmp_path / 'new'))}." in report

    mlassay("triage", "results.json", "--iree-bin-dir=mended", "--to=again")
    assert "**Release.** case does not fail here" in (tmp_path / "again/report.md").read_text()


@pytest.mark.slow
def test_a_local_build_is_not_blamed_for_the_installed_release(mlassay, tmp_path, monkeypatch):
    installed = version("iree-base-compiler")
    write_case(tmp_path / "case")
    for name, fault in {"1.0": "", installed: REFUSE, "new": REFUSE}.items():
        write_faulty_tools(tmp_path / name, fault)
    published = [Version("1.0"), Version(installed)]
    monkeypatch.setattr(explaining, "published_releases", lambda _: published)
    monkeypatch.setattr(explaining, "install_release", lambda _, name, __: tmp_path / str(name))
    assert mlassay("run", "case", "--iree-bin-dir=new").code == 1
    report = report_of(mlassay("triage", "results.json", "--iree-bin-dir=new"), tmp_path)
    assert f"**Release.** It changed after 1.0, in {installed}." in report


@pytest.mark.slow
def test_flags_are_held_against_a_config_that_compiled_whatever_its_run_gave(mlassay, tmp_path):
    write_case(tmp_path / "case", WRONG)
    write_faulty_tools(tmp_path / "tools", f'case "$*" in *=O1*) {REFUSE};; esac')
    flags = json.loads(write_config(tmp_path / "good.json").read_text())["iree_compile_flags"]
    flags.append("--iree-opt-level=O1")
    write_config(tmp_path / "bad.json", config_name="bad", iree_compile_flags=flags)
    tools = "--iree-bin-dir=tools"
    assert mlassay("run", "case", tools, "--config-files", "good.json", "bad.json").code == 1
    assert "add --iree-opt-level=O1" in report_of(mlassay(*TRIAGE, tools), tmp_path)


def test_a_failure_with_verified_numbers_is_no_pass_and_neither_is_the_same_config():
    unloadable = Failure(stage="run", kind="diagnostic", cause="it cannot be loaded")
    compared = partial(benchmark, outputs=[OutputError(name="out", matches=True)])
    red, alike = (
        compared(config=name, outcome="failed", failure=unloadable).record for name in "ab"
    )
    earlier, other = (compared(config=name).record for name in "ac")
    assert passes_of(red, [red, alike, earlier, other]) == [other]
