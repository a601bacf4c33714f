import pytest

from mlassay.config import checks
from support import write_case, write_config


@pytest.mark.slow
def test_check_reports_every_problem(mlassay, tmp_path):
    write_case(tmp_path / "suite/a")
    (write_case(tmp_path / "suite/b") / "case.json").write_text('{"modles": []}')
    lists = {"expected_compile_failures": ["a", "gone"], "expected_run_failures": ["a", "a"]}
    write_config(tmp_path / "c.json", tuning_spec="absent_spec.mlir", **lists)
    done = mlassay("check", "suite", "--config-files", "c.json")
    assert done.code == 1
    for says in (
        "mean 'modules'",
        "more than once",
        "in both",
        "no case: gone",
        "absent_spec.mlir",
    ):
        assert says in done.output
    write_config(tmp_path / "c.json", expected_run_failures=["a"])
    assert mlassay("check", "suite/a", "c.json").code == 0


@pytest.mark.parametrize(
    ("name", "keys", "says"),
    [
        ("cpu", {}, "[framework]_[device]_[options].json"),
        ("iree_cpu_x", {"config_name": "other"}, "config_name must be 'iree_cpu_x'"),
        ("migraphx_ref_x", {}, "its settings are for iree"),
        ("iree_cpu_x", {"skip_run_tests": ["a"]}, "has no reason"),
    ],
)
def test_the_rules_for_a_bundled_config(tmp_path, monkeypatch, name, keys, says):
    path = write_config(tmp_path / f"{name}.json", **{"config_name": name} | keys)
    monkeypatch.setattr(checks, "bundled_configs", lambda: [path])
    (problem,) = checks.check_config(path, [], suites_given=True)
    assert says in problem


@pytest.mark.slow
def test_doctor_says_what_each_config_can_do_and_lacks(mlassay, tmp_path):
    write_config(tmp_path / "good.json")
    write_config(tmp_path / "flag.json", iree_compile_flags=["--iree-rocm-target-chip=gfx90a"])
    write_config(tmp_path / "device.json", iree_run_module_flags=["--device=hip://99"])
    done = mlassay("doctor", "--config-files", "good.json", "flag.json", "device.json")
    rows = {line.split()[0]: line.split(maxsplit=3)[1:] for line in done.output.splitlines()}
    assert done.code == 4
    assert [rows[name][:2] for name in ("good", "device", "flag")] == [
        ["yes", "yes"],
        ["yes", "no"],
        ["no", "no"],
    ]
    assert "hip://99" in rows["device"][2]
    assert "use --iree-rocm-target=gfx90a" in rows["flag"][2]


@pytest.mark.slow
def test_check_takes_a_cases_file_as_run_does(mlassay, tmp_path):
    case = write_case(tmp_path / "a")
    done = mlassay("check", case / "run_module_io_flags.txt")
    assert (done.code, done.output) == (0, "0 configs and 1 case checked: 0 problems\n")


@pytest.mark.slow
def test_an_entry_for_a_python_test_is_not_stale_outside_pytest(command, mlassay, tmp_path):
    write_case(tmp_path / "suite/a")
    (tmp_path / "conftest.py").touch()
    (tmp_path / "test_m.py").write_text("def test_mine(assay): ...")
    (tmp_path / "test_other.py").write_text("def test_plain(): ...")
    write_config(tmp_path / "configs/c.json", skip_run_tests=["test_m/test_mine", "test_plain"])
    given = ["suite", "--config-files", "configs/c.json"]
    assert "1 stale entry names no case: test_plain\n" in command("check", *given).out
    done = mlassay("run", *given, "--strict-checks")
    assert "1 stale entry names no case: test_plain\n" in done.output
