import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_samples import kernel
from mlassay.bench.baselines import Baselines, check_all
from mlassay.bench.comparison import Rules
from mlassay.errors import BadFileError
from mlassay.records import Outcome, SkipKind
from mlassay.report.benchmarks import is_red, render_benchmarks
from perf_samples import WRONG_OUTPUT, benchmark, noisy, run_of

BASE = benchmark(times=noisy(10, 12, seed=1))


def newer(level=10, **more):
    return benchmark(times=noisy(level, 12, seed=2), version="2.0", **more)


def gate(folder, new):
    checks = check_all([new], Baselines(folder), Rules())
    return is_red(run_of(new), checks), "\n".join(render_benchmarks(run_of(new), checks))


@pytest.mark.parametrize(
    ("new", "red", "said"),
    [
        (newer(), False, "✅ 1 benchmark: 1 within baseline"),
        (newer(10.5), True, "❌ slower: +"),
        (newer(dispatch_count=11), True, "❌ dispatches +1 since 1.0"),
        (newer(dispatch_count=9), False, "| 🔆 improved: dispatches -1 since 1.0"),
        (newer(binary_bytes=1010), False, "| size +1.0% since 1.0"),
        (newer(binary_bytes=1100), True, "❌ size +10.0% since 1.0"),
        (newer(20, cpu="Other CPU"), False, "⚪ 1 benchmark: 1 no baseline"),
        (newer(20, config="other"), False, "⚪ 1 benchmark: 1 no baseline"),
        (benchmark(**WRONG_OUTPUT), True, "no valid time"),
    ],
)
def test_a_run_against_its_baseline(tmp_path, new, red, said):
    Baselines(tmp_path).update([BASE])
    is_it_red, summary = gate(tmp_path, new)
    assert is_it_red == red
    assert said in summary


def test_a_baseline_without_hashes_gates_but_never_says_unchanged(tmp_path):
    compiled = benchmark(metrics={"spilled_registers": 0})
    compiled.record.kernels = [kernel(1, code_hash="a", pipeline="TileAndFuse")]
    (path,) = Baselines(tmp_path).update([compiled])
    assert "✅ 1 benchmark: 1 unchanged" in gate(tmp_path, compiled)[1]
    path.write_text(
        re.sub(r',\s*"(binary_sha256|code_hash|pipeline)": "[^"]*"', "", path.read_text())
    )
    red, summary = gate(tmp_path, compiled)
    assert (red, "unchanged" in summary) == (False, False)
    assert "same figures as with 1.0; the code may differ" in summary
    assert gate(tmp_path, benchmark(metrics={"spilled_registers": 1}))[0]


def test_a_run_that_needs_far_more_memory_is_red_though_the_binary_is_the_same(tmp_path):
    def needing(mib):
        return BASE.model_copy(update={"peak_memory_bytes": mib << 20})

    Baselines(tmp_path).update([needing(400)])
    assert not gate(tmp_path, needing(480))[0]
    red, summary = gate(tmp_path, needing(600))
    assert (red, "❌ run-memory +50.0%" in summary) == (True, True)


def test_counts_made_without_a_device_gate_a_run_on_one_but_not_its_time(tmp_path):
    compiled = benchmark()
    compiled.record.stack.device = None
    assert Baselines(tmp_path).update([compiled]) == [tmp_path / "cpu/compile-only.json"]
    assert gate(tmp_path, newer(dispatch_count=11))[0]
    assert "⚪ 1 benchmark: 1 no baseline" in gate(tmp_path, newer())[1]


def test_a_case_that_the_config_cannot_read_is_counted_and_leaves_the_tick(tmp_path):
    Baselines(tmp_path).update([BASE])
    skip = {"outcome": Outcome.SKIPPED, "skip_kind": SkipKind.UNSUITED, "binary_bytes": None}
    run = run_of(newer(), benchmark("pipeline", **skip))
    heading = next(render_benchmarks(run, check_all(run.benchmarks, Baselines(tmp_path), Rules())))
    assert heading == "## ✅ 2 benchmarks: 1 within baseline, 1 not for this config"


def test_an_update_keeps_other_cases_and_takes_nothing_from_a_failure(tmp_path):
    Baselines(tmp_path).update([BASE])
    Baselines(tmp_path).update([benchmark("vae", [1, 1, 1]), benchmark(**WRONG_OUTPUT)])
    assert len(Baselines(tmp_path).find(BASE.record).process_medians_ms) == 12
    assert Baselines(tmp_path).find(benchmark("vae").record).process_medians_ms == [1, 1, 1]


def test_a_damaged_baseline_is_an_error_and_is_not_overwritten(tmp_path):
    (path,) = Baselines(tmp_path).update([BASE])
    path.write_text("<<<<<<< HEAD\n")
    with pytest.raises(BadFileError, match="is not a baseline"):
        Baselines(tmp_path).update([BASE])
    assert path.read_text() == "<<<<<<< HEAD\n"


def dispatches_in_baseline(folder, of):
    found = Baselines(folder).find(of.record)
    return found and found.dispatch_count


def test_two_configs_never_share_a_baseline(tmp_path):
    configs = [("cpu+debug", "a"), ("cpu-debug", "b"), ("CPU-debug", "c"), ("cpu-debug", "d")]
    runs = []
    for count, (name, file) in enumerate(configs, 1):
        runs.append(run := benchmark(config=name, dispatch_count=count))
        (tmp_path / file).touch()
        run.record.config_file = str(tmp_path / file)
        # Until it has its own, the last is held against that of its namesake.
        assert dispatches_in_baseline(tmp_path / "apart", run) == (2 if file == "d" else None)
        Baselines(tmp_path / "apart").update([run])
    Baselines(tmp_path / "together").update(runs)
    runs[0].record.config_file = str((tmp_path / "a").rename(tmp_path / "moved"))
    for folder in ("apart", "together"):
        assert [dispatches_in_baseline(tmp_path / folder, run) for run in runs] == [1, 2, 3, 4]


def test_updates_at_the_same_time_lose_nothing(tmp_path):
    runs = [benchmark(f"case{count}", dispatch_count=count) for count in range(1, 9)]
    all_have_read = threading.Barrier(len(runs))

    def update(run):
        (baselines := Baselines(tmp_path)).find(run.record)
        all_have_read.wait()
        baselines.update([run])

    Baselines(tmp_path).update([BASE])
    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(update, runs))
    assert [dispatches_in_baseline(tmp_path, run) for run in runs] == list(range(1, 9))


def test_each_data_set_of_a_case_has_a_compile_only_baseline_of_its_own(tmp_path):
    large = benchmark(variant="batch_4", binary_bytes=2000, run_requested=False)
    small = benchmark(variant="batch_1", binary_bytes=1000, run_requested=False)
    Baselines(tmp_path).update([large, small])
    assert [Baselines(tmp_path).find(b.record).binary_bytes for b in (large, small)] == [2000, 1000]
    assert not gate(tmp_path, large)[0]
