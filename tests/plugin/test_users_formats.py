"""Case folders as other harnesses know them, through the real compiler."""

import json

import numpy as np
import pytest

from mlassay.backends.iree.tools import find_tool
from mlassay.process.running import Command, run_tool
from support import ABS, CPU_FLAGS, RIGHT, UNCOMPILABLE, WRONG, write_case, write_config

RUN = ("run", "suite", "--config-files", "c.json")
TYPES = ["bf16", "f8E4M3FN", "f16", "i1", "i4", "i8", "i64", "complex<f32>"]
IDENTITIES = "".join(
    f"func.func @f{index}(%x: tensor<2x{name}>) -> tensor<2x{name}> "
    f"{{ return %x : tensor<2x{name}> }}\n"
    for index, name in enumerate(TYPES)
)
IDENTITIES += "func.func @pair(%x: i32) -> (i32, i32) { return %x, %x : i32, i32 }"
WEIGHTED = """
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
func.func @scale(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = util.global.load @w : tensor<4xf32>
  %y = arith.mulf %x, %w : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
CALLER = """
module @caller {
  func.func private @module.scale(tensor<4xf32>) -> tensor<4xf32>
  func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = func.call @module.scale(%x) : (tensor<4xf32>) -> tensor<4xf32>
    %z = func.call @module.scale(%y) : (tensor<4xf32>) -> tensor<4xf32>
    return %z : tensor<4xf32>
  }
}
"""


def write_case_list(folder, source, flag_files, remote_files=()):
    folder.mkdir(parents=True)
    (folder / "model.mlir").write_text(source)
    (folder / "attention_spec.mlir").write_text("// Never a case's source.")
    for name, flags in flag_files.items():
        (folder / f"{name}.txt").write_text(flags)
    cases = [
        {"name": name, "runtime_flagfile": f"{name}.txt", "remote_files": remote_files}
        for name in flag_files
    ]
    document = {"file_format": "test_cases_v0", "test_cases": cases}
    (folder / "anything.json").write_text(json.dumps(document))


@pytest.mark.slow
def test_every_element_type_is_checked_both_ways(mlassay, tmp_path):
    def flags(function, given, *expected):
        outputs = "".join(f"--expected_output={value}\n" for value in expected)
        return f"--function={function}\n--input={given}\n{outputs}"

    files = {}
    for index, name in enumerate(TYPES[:-1]):
        files[f"right_{name}"] = flags(f"f{index}", f"2x{name}=1 0", f"2x{name}=1 0")
        files[f"wrong_{name}"] = flags(f"f{index}", f"2x{name}=1 0", f"2x{name}=1 1")
    files["right_complex"] = flags("f7", "@z.npy", "@z.npy")
    files["wrong_complex"] = flags("f7", "@z.npy", "2xcf64")
    files["right_unsigned"] = flags("f5", "@u.npy", "2xi8=200 1")
    files["right_scalars"] = flags("pair", "3", "(ignored)", "3")
    files["wrong_scalars"] = flags("pair", "3", "(ignored)", "4")
    files["wrong_type"] = flags("f2", "2xf16=0", "2xbf16=0")
    files["wrong_shape"] = flags("f0", "2xbf16=0", "1x2xbf16=0")
    write_case_list(folder := tmp_path / "suite/types", IDENTITIES, files)
    np.save(folder / "z.npy", np.array([1 + 2j, 3j], "c8"))
    np.save(folder / "u.npy", np.array([200, 1], "u1"))
    write_config(tmp_path / "c.json")
    expected = {f"types/{n}": "passed" if n.startswith("right") else "failed" for n in files}
    assert mlassay(*RUN).outcomes == expected


@pytest.mark.slow
def test_a_config_of_2024_gives_inputs_parameters_and_a_second_module(mlassay, tmp_path):
    write_case_list(folder := tmp_path / "suite/unet", WEIGHTED, {"real_weights": ""})
    (tmp_path / "caller.mlir").write_text(CALLER)
    for tool, *arguments in (
        ["iree-compile", "../../caller.mlir", *CPU_FLAGS, "-o", "caller.vmfb"],
        ["iree-create-parameters", "--splat=w=4xf32=3", "--output=w.irpa"],
    ):
        assert run_tool(Command([str(find_tool(tool, None)), *arguments], folder)).exit_code == 0
    flags = [
        "--device=local-task",
        "--parameters=model=w.irpa",
        "--module=caller.vmfb",
        "--input=4xf32=1",
        "--expected_output=4xf32=9.5",
        "--expected_f32_threshold=0.8f",
    ]
    write_config(tmp_path / "c.json", iree_run_module_flags=flags)
    record = mlassay(*RUN, "-k", "cpu_real_weights").record
    assert (record.outcome, record.outputs[0].largest_error) == ("passed", 0.5)
    assert "a 5% scale would pass" in record.unchecked[0]


def test_a_broken_case_is_an_error_that_no_list_excuses_and_the_rest_run(mlassay, tmp_path):
    suite = tmp_path / "suite"
    write_case(suite / "good").joinpath("run_module_io_flags.txt").rename(
        suite / "good/test_data_flags.txt"
    )
    write_case(suite / "unchecked", "--input=4xf32=1")
    write_case(suite / "misnamed").joinpath("run_module_io_flags.txt").rename(suite / "misnamed/x")
    write_case(suite / "bad_absent_file", "--input=@absent.npy")
    write_case(suite / "bad_function", f"--function=other\n{RIGHT}")
    write_case(suite / "bad_input_count", f"--input=4xf32=1\n{RIGHT}")
    write_case(suite / "bad_input_shape", "--input=5xf32=1\n--expected_output=4xf32=1")
    write_case(suite / "bad_output_count", f"{RIGHT}--expected_output=4xf32=1")
    write_case(suite / "bad_device", f"--device=other\n{RIGHT}")
    write_case(suite / "bad_module", f"--module=x.vmfb\n{RIGHT}").joinpath("x.vmfb").touch()
    write_case(suite / "bad_flag", f"--no_such_flag\n{RIGHT}")
    write_case(suite / "bad_no_weights", RIGHT, WEIGHTED)
    write_case(suite / "bad_no_source").joinpath("model.mlir").unlink()
    write_case(suite / "bad_two_sources").joinpath("other.mlirbc").touch()
    (write_case(suite / "bad_json") / "run_module_io_flags.txt").rename(
        suite / "bad_json/case.json"
    )
    write_config(tmp_path / "c.json", expected_run_failures=["bad_*"])
    done = mlassay(*RUN)
    broken = {path.name: "error" for path in suite.glob("bad_*")}
    assert done.outcomes == broken | {
        "good": "passed",
        "unchecked": "passed",
        "misnamed": "skipped",
    }
    assert done.records["unchecked"].extent == "ran unchecked"


@pytest.fixture
def remote_suite(server, tmp_path):
    for name in ("a", "b", "unselected", "gone"):
        file = "x.bin" if name in "ab" else f"{name}.bin"
        flags = f"--input=4xf32=@{file}\n--expected_output=4xf32=1 2 3 4"
        write_case_list(tmp_path / "suite" / name, ABS, {"real": flags}, [server.url(file)])
    server.files = dict.fromkeys(["x.bin", "unselected.bin"], np.arange(1, 5, dtype="f4").tobytes())
    write_config(tmp_path / "c.json", expected_run_failures=["gone"])


@pytest.mark.slow
@pytest.mark.usefixtures("remote_suite")
def test_remote_files_come_once_for_selected_tests_outside_the_deadline(mlassay, server, tmp_path):
    assert mlassay(*RUN, "--skip-all-runs").code == 0
    assert server.requests == []
    server.faults = [3, "truncate"]
    done = mlassay(*RUN, "-n2", "--timeout=2", "-k", "not unselected and not gone")
    assert done.outcomes == {"a/real": "passed", "b/real": "passed"}
    # The other worker asks whether the file has changed. A second download would have to resume.
    assert server.requests in ([("x.bin", None)], [("x.bin", None)] * 2)
    assert not list((tmp_path / "suite").rglob("*.bin"))


@pytest.mark.usefixtures("remote_suite")
def test_a_404_is_skipped_or_an_error_but_never_an_expected_failure(mlassay):
    record = mlassay(*RUN, "-k", "gone").record
    assert (record.outcome, "404" in record.reason) == ("skipped", True)
    assert mlassay(*RUN, "-k", "gone", "--no-skip-tests-missing-files").record.outcome == "error"


def test_an_entry_may_name_one_variant(mlassay, tmp_path):
    write_case_list(tmp_path / "suite/model", ABS, {"one": RIGHT, "two": WRONG})
    write_config(tmp_path / "c.json", expected_run_failures=["model/two"])
    assert mlassay(*RUN).outcomes == {"model/one": "passed", "model/two": "expected failure"}


def test_no_case_hides_behind_its_folders_name_or_another_suites_case(mlassay, tmp_path):
    for folder in ("a/build/deep", "a/__and__", "a/abs"):
        write_case(tmp_path / "suite" / folder, WRONG)
    write_case(tmp_path / "suite/b/abs")
    write_case_list(tmp_path / "suite/b/url", ABS, {"x": "--input=@w.npy"}, ["https://[x]/w.npy"])
    for root in "ab":
        (tmp_path / "suite" / root / "conftest.py").touch()
    write_config(tmp_path / "c.json")
    failed = dict.fromkeys(["a/build/deep", "a/__and__", "a/abs"], "failed")
    assert mlassay(*RUN).outcomes == failed | {"b/abs": "passed", "b/url/x": "error"}


@pytest.mark.slow
def test_a_run_flag_reads_from_the_cases_folder_and_writes_nothing_there(mlassay, tmp_path):
    folder = write_case(tmp_path / "suite/case", f"{RIGHT}--executable_plugin=plugin.so\n")
    (folder / "plugin.so").write_text("not a library")
    for name in ("suite/writes", "suite/overwrites"):
        write_case(tmp_path / name)
    (tmp_path / "suite/overwrites/replay").write_text("mine")
    flags = ["--device=local-sync", "--device_replay_output=replay"]
    write_config(tmp_path / "c.json", iree_run_module_flags=flags)
    done = mlassay("run", "suite", "--config-files", "c.json")
    assert (done.outcomes["writes"], done.outcomes["overwrites"]) == ("passed", "passed")
    assert str(folder / "plugin.so") in done.records["case"].failure.details
    assert [path.read_text() for path in tmp_path.rglob("replay")] == ["mine"]


@pytest.mark.slow
def test_the_report_log_holds_what_irees_script_rebuilds_its_lists_from(mlassay, tmp_path):
    for prefix in ("listed", "new"):
        write_case(tmp_path / f"suite/node/{prefix}_compile", "", UNCOMPILABLE)
        write_case(tmp_path / f"suite/node/{prefix}_run", WRONG)
    write_case(tmp_path / "suite/node/fixed")
    write_case(tmp_path / "suite/node/error", "--input=@absent.npy")
    lists = {
        "expected_compile_failures": ["node/listed_compile"],
        "expected_run_failures": ["node/listed_run", "node/fixed"],
    }
    write_config(tmp_path / "c.json", **lists)
    mlassay("run", "suite", "--config-files", "c.json", "--report-log=log.json")
    tools = {}
    for event in map(json.loads, (tmp_path / "log.json").read_text().splitlines()):
        if event.get("when") == "call" and event["outcome"] != "passed":
            name = dict(event["user_properties"])["relative_test_directory_name"]
            tools[name] = event["longrepr"].partition("Error invoking ")[2]
    assert tools == {
        **dict.fromkeys(["node/listed_compile", "node/new_compile"], "iree-compile"),
        **dict.fromkeys(["node/listed_run", "node/new_run"], "iree-run-module"),
        **dict.fromkeys(["node/fixed", "node/error"], ""),
    }
