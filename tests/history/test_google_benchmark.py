import json
import subprocess
from datetime import UTC, datetime

import pytest

from mlassay.backends.iree.tools import find_tool
from mlassay.errors import BadFileError
from mlassay.history.importing import read_google_benchmark
from mlassay.history.series import Key, load_history

MODULE = """func.func @main() -> tensor<64xf32> {
  %one = util.unfoldable_constant dense<1.0> : tensor<64xf32>
  %two = arith.addf %one, %one : tensor<64xf32>
  return %two : tensor<64xf32>
}"""


@pytest.fixture
def read(tmp_path):
    def read_rows(*rows, date="2026-03-01T02:00:00+02:00"):
        report = {"context": {"date": date}, "benchmarks": rows}
        (tmp_path / "b.json").write_text(json.dumps(report))
        return read_google_benchmark(tmp_path / "b.json")

    return read_rows


def test_the_output_of_iree_benchmark_module_is_imported(command, tmp_path):
    (tmp_path / "m.mlir").write_text(MODULE)
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    subprocess.run([find_tool("iree-compile", None), "m.mlir", *target, "-o=m.vmfb"], check=True)
    flags = ["--module=m.vmfb", "--function=main", "--time_unit=us", "--benchmark_min_time=3x"]
    flags += ["--benchmark_repetitions=3", "--benchmark_out=b.json", "--device=local-sync"]
    flags += ["--dispatch_statistics"]
    subprocess.run([find_tool("iree-benchmark-module", None), *flags], check=True)
    for said in ("added 1 time", "1 already there"):
        assert said in command("history", "import", "b.json", "--history=h", "--benchmark=mine").out
    rows = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert "dispatch" in rows[-1]["name"]
    (median,) = (row["real_time"] for row in rows if row.get("aggregate_name") == "median")
    (point,) = load_history(tmp_path / "h").series[Key("mine", "", "")]
    assert point.ms == pytest.approx(median / 1000)


def test_each_row_has_its_own_unit_and_only_times_count(read):
    found = read(
        {"name": "a", "real_time": 2e6},
        {
            "name": "b_median",
            "run_name": "b",
            "aggregate_name": "median",
            "real_time": 3,
            "time_unit": "s",
        },
        {"name": "b_stddev", "run_name": "b", "aggregate_name": "stddev", "real_time": 9},
        {"name": "c", "real_time": 1, "error_occurred": True},
    )
    midnight = datetime(2026, 3, 1, tzinfo=UTC)
    assert found.measurements == [(midnight, "a", 2), (midnight, "b", 3000)]
    assert found.without_time == ["c"]


def test_an_aggregate_is_known_by_its_name_alone(read):
    rows = [{"name": f"a{end}", "real_time": 2e6} for end in ("", "_mean", "_median", "_stddev")]
    rows.append({"name": "reduce_mean", "run_type": "iteration", "real_time": 2e6})
    assert [one.benchmark for one in read(*rows).measurements] == ["a", "reduce_mean"]


def test_what_is_wrong_is_named(read):
    with pytest.raises(BadFileError, match="none of its benchmarks has a time"):
        read({"name": "a", "real_time": 0})
    with pytest.raises(BadFileError, match=r"context\.date: 'soon' is not a date"):
        read({"name": "a", "real_time": 1}, date="soon")
    with pytest.raises(BadFileError, match=r"not Google Benchmark's JSON .*time_unit"):
        read({"name": "a", "real_time": 1, "time_unit": "days"})
