"""Matching kernels, and the rules by which one compiled program is judged against another."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_samples import kernel, with_kernels
from mlassay.bench import benchmarking
from mlassay.bench.baselines import Baselines, check_all
from mlassay.bench.comparison import Assessment, Rules, compare_runs, programs_of
from mlassay.kernels import match_kernels
from mlassay.records import Outcome, Stage, Step
from mlassay.report.benchmarks import is_red, render_benchmarks
from mlassay.report.comparison import render_comparison
from mlassay.text.kernels import change_word
from perf_samples import benchmark, run_of

CONV = "conv_2x8x8x64x3x3x32_f16xf16xf32"
CACHED = Step(stage=Stage.COMPILE, name="compiler", seconds=99, cached=True)
OPERATIONS = st.sampled_from(["matmul_8x8x8_f32", "matmul_4x16x8_f32", "elementwise_8_f32", CONV])
KERNELS = st.lists(st.tuples(OPERATIONS, st.integers(0, 2)), max_size=8).map(
    lambda drawn: [kernel(number, *one) for number, one in enumerate(drawn)]
)


def costing(seconds, memory=1 << 30, passes=None, **more):
    steps = [Step(stage=Stage.COMPILE, name="compiler", seconds=seconds, passes=passes or {})]
    metrics = {"compile_cpu_seconds": seconds, "compile_peak_bytes": memory}
    return {"metrics": metrics, "steps": steps, **more}


def planning(mib):
    return {"metrics": {"planned_bytes": mib << 20}}


def tuned(*each):
    return with_kernels(*(kernel(number, tuned=one) for number, one in enumerate(each)))


def compiled_only(kernels=(), **fields):
    made = benchmark(run_requested=False, **fields)
    made.record.kernels, made.record.stack.device = list(kernels), None
    return made


@pytest.fixture(params=["gate", "comparison"])
def judged(request, tmp_path):
    """Return whether the new program is red, and the summary. Both ways must agree."""

    def judge(*sides):
        old, new = (compiled_only(**side) for side in sides)
        if request.param == "comparison":
            comparison = compare_runs(run_of(old), run_of(new), Rules())
            return comparison.red, "\n".join(render_comparison(comparison))
        Baselines(tmp_path).update([old])
        checks = check_all([new], Baselines(tmp_path), Rules())
        return is_red(run_of(new), checks), "\n".join(render_benchmarks(run_of(new), checks))

    return judge


@given(KERNELS, KERNELS)
def test_every_kernel_is_in_exactly_one_pair(old, new):
    pairs = match_kernels(old, new)
    assert [pair.new for pair in pairs if pair.new] == new
    assert sorted(pair.old.name for pair in pairs if pair.old) == sorted(k.name for k in old)


@given(KERNELS, st.randoms())
def test_renumbering_and_reordering_change_nothing(old, random):
    shuffled = random.sample(old, len(old))
    new = [k.model_copy(update={"name": f"other_{n}"}) for n, k in enumerate(shuffled)]
    assert not any(pair.changed for pair in match_kernels(old, new))


@given(
    st.lists(st.tuples(st.integers(9, 11), st.integers(970, 1030), KERNELS), min_size=2, max_size=2)
)
def test_only_a_loss_that_cannot_be_traded_is_red_in_both_directions(sides):
    runs = []
    for dispatches, size, kernels in sides:
        fields = with_kernels(kernel(99, "fill_8_f32"), *kernels)
        runs.append(run_of(compiled_only(dispatch_count=dispatches, binary_bytes=size, **fields)))
    (there,), (back,) = (compare_runs(*order, Rules()).rows for order in (runs, runs[::-1]))
    assert there.program.gains == [loss.change.metric for loss in back.program.losses]
    assert there.program.same_code == back.program.same_code
    if there.assessment is Assessment.IMPROVED:
        assert back.assessment is Assessment.REGRESSED
    if there.program.red and back.program.red:
        assert not any(loss.change.metric.tradable for loss in there.program.regressions)


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [("a", "a", "unchanged"), ("a", "b", "changed"), (None, "b", "with no hash to compare")],
)
def test_only_equal_hashes_make_a_kernel_unchanged(old, new, word):
    (pair,) = match_kernels([kernel(1, code_hash=old)], [kernel(2, code_hash=new)])
    assert change_word(pair) == word


def test_the_kernels_that_went_are_named_with_those_that_came_or_changed(judged):
    old = with_kernels(kernel(1, CONV), kernel(2, tile_sizes={"workgroup": (64, 64)}))
    new = with_kernels(kernel(1, "fill_8_f32"), kernel(2, tile_sizes={"workgroup": (16, 16)}))
    red, summary = judged(old, new)
    assert not red
    assert f"| removed | main_dispatch_1_{CONV} |" in summary
    assert "| added | main_dispatch_1_fill_8_f32 |" in summary
    assert "| Tiles workgroup 64x64 → workgroup 16x16 |" in summary


def test_an_operation_is_matched_through_a_change_of_layout():
    old = [kernel(1, "conv_2x64x8x8x32x3x3_f16xf16xf32"), kernel(2, "elementwise_8_f32")]
    new = [kernel(1, "transpose_8_f32"), kernel(5, CONV)]
    pairs = [(pair.old, pair.new) for pair in match_kernels(old, new)]
    assert pairs == [(None, new[0]), (old[0], new[1]), (old[1], None)]


def test_a_kernel_that_starts_spilling_is_not_hidden_by_one_that_stops(judged):
    old = with_kernels(kernel(1, vector_spills=90), kernel(2, CONV))
    new = with_kernels(kernel(1), kernel(7, CONV, vector_spills=5))
    red, summary = judged(old, new)
    assert red
    assert f"| main_dispatch_7_{CONV} | 5 | 0 |" in summary
    assert not judged(old, with_kernels(kernel(3, vector_spills=80), kernel(4, CONV)))[0]


def test_twins_that_change_places_are_no_regression(judged):
    old = with_kernels(kernel(1, vector_spills=9), kernel(2))
    new = with_kernels(kernel(1, code_bytes=99), kernel(2, vector_spills=9, code_bytes=99))
    assert not judged(old, new)[0]


def test_the_same_code_under_a_new_word_for_its_operation_is_unchanged():
    old, new = (kernel(1, f"{word}_8x8x8_f16", code_hash="a") for word in ("matmul", "matmul_like"))
    assert [change_word(pair) for pair in match_kernels([old], [new])] == ["unchanged"]


def test_more_dispatches_name_the_kernels_that_are_launched_more(judged):
    new = with_kernels(kernel(1, launches=2), kernel(2, CONV)) | {"dispatch_count": 12}
    red, summary = judged(with_kernels(kernel(1)), new)
    assert red
    assert f"| main_dispatch_2_{CONV} | 1 | no such kernel |" in summary


@pytest.mark.parametrize(
    ("old", "new", "red", "said"),
    [
        (costing(10), costing(12), False, "| unchanged"),
        (costing(0.2), costing(0.4), False, "| unchanged"),
        (costing(10), costing(25), False, "unchanged code, compile-time +150.0%"),
        (costing(0.5), costing(2), False, "compile time is too noisy between runs"),
        (costing(10), costing(31), True, "❌ compile-time +210.0%"),
        (costing(10), costing(15, 2 << 30), True, "Compile memory: "),
        (costing(20), costing(10, dispatch_count=11), True, "❌ dispatches +1"),
        (costing(10), costing(10, 2 << 30), True, "❌ compile-memory +100.0%"),
        (costing(10), costing(99, cpu="Other"), False, "not judged (other hardware)"),
        (costing(10), {"steps": [CACHED]}, False, "not judged (from the cache)"),
        ({}, with_kernels(kernel(1)), False, "lacks spills, without-matrix-cores"),
        (with_kernels(kernel(1)), {}, True, "no figure for spills, without-matrix-cores"),
        ({}, {"version": "2"}, False, "1 changed, not yet timed"),
        ({}, {"binary_bytes": 500}, False, "⚪ changed, not yet timed: size -50.0%"),
        ({}, {"binary_bytes": 1100, "dispatch_count": 9}, False, "🔀 mixed: dispatches -1, size +"),
        ({}, {"binary_bytes": 900, "dispatch_count": 11}, False, "🔀 mixed: dispatches +1, size -"),
        (planning(100), planning(109), False, "planned-memory +9.0%"),
        (planning(100), planning(120) | {"dispatch_count": 9}, True, "planned-memory +20.0%"),
        (tuned(True, True), tuned(True, False), True, "| not set by it | set by the tuning spec |"),
        (tuned(True, False), tuned(True, True), False, "not yet timed: tuned-kernels +1"),
        ({}, {"dispatch_count": None}, True, "no figure for dispatches"),
    ],
)
def test_what_is_judged_and_what_is_only_said(judged, old, new, red, said):
    is_it_red, summary = judged(old, new)
    assert is_it_red == red
    assert said in summary


@pytest.mark.parametrize(("pairing", "red"), [("one run", True), ("another", False)])
def test_a_small_rise_in_compile_time_counts_only_between_the_sides_of_one_run(pairing, red):
    old, new = (compiled_only(**costing(seconds)) for seconds in (10, 15))
    old.compile_pairing, new.compile_pairing = "one run", pairing
    comparison = compare_runs(run_of(old), run_of(new), Rules())
    assert comparison.red == red
    assert ("❌ compile-time +50.0%" in "".join(render_comparison(comparison))) == red


def test_one_quiet_moment_of_the_old_side_is_no_regression(monkeypatch):
    old, new = (compiled_only(**costing(seconds)) for seconds in (10, 15))
    old.compile_pairing = new.compile_pairing = "one run"
    busy = compiled_only(**costing(15)).record
    monkeypatch.setattr(benchmarking, "_compile_again", lambda *_: busy)
    sides = [(None, old.record), (None, new.record)]
    benchmarking.confirm_compile_cost(None, sides, lambda: programs_of(old, new).red)
    assert not programs_of(old, new).red


def test_a_slower_compile_names_the_passes_that_grew(judged):
    old, new = ({"Steady": 4, "Inliner": seconds} for seconds in (1, 31))
    _, summary = judged(costing(10, passes=old), costing(40, passes=new))
    assert "| Inliner | 31.0 s | 1.0 s |" in summary
    assert "Steady" not in summary


def test_quantizing_has_a_column_of_its_own(judged):
    steps = [
        Step(stage=s, name=s, seconds=t) for s, t in ((Stage.QUANTIZE, 30), (Stage.COMPILE, 2))
    ]
    _, summary = judged({"steps": steps}, {"steps": steps})
    assert "| Quantize | Compile |" in summary
    assert "| 30.0 s | 2.0 s |" in summary


def test_a_program_that_no_longer_compiles_keeps_a_comparison_from_being_green():
    excused = compiled_only(name="vae", outcome=Outcome.EXPECTED_FAILURE, binary_bytes=None)
    old, new = run_of(compiled_only(), compiled_only(name="vae")), run_of(compiled_only(), excused)
    heading = next(render_comparison(compare_runs(old, new, Rules())))
    assert heading == "## ⚠️ Inconclusive: 1 missing, 1 compiled only"


def test_kernel_times_are_compared_across_a_renumbering_and_runners_are_named():
    before, after = kernel(1), kernel(9)
    old = benchmark(times=[10] * 5, kernels={before.name: 4})
    new = benchmark(times=[13] * 5, kernels={after.name: 7}, version="2.0")
    old.record.kernels, new.record.kernels, new.record.runner.name = [before], [after], "spare"
    summary = "\n".join(render_comparison(compare_runs(run_of(old), run_of(new), Rules())))
    assert f"| {after.name} | 7.000 ms | 4.000 ms | +3.000 ms |" in summary
    assert "The new run was on spare, and the old on runner." in summary
