from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mlassay.cases.case import Case
from mlassay.cases.suite import Suite
from mlassay.cases.walk import cases_at
from mlassay.plugin.distribution import Durations, assign_shards, expected_seconds
from support import CHECKOUT


def case_on_cpu(root, name, variant="", modules=("m.mlir",)):
    folder = Path(root, name)
    return Case(Suite(Path(root)), folder, folder / "case.json", variant, modules), "cpu"


@given(st.lists(st.floats(0, 100), min_size=1, max_size=30), st.integers(1, 6), st.booleans())
def test_shards_agree_across_machines_and_are_balanced_by_known_times(seconds, count, timed):
    times = {(f"c{n}", "cpu"): time for n, time in enumerate(seconds)}
    durations = Durations(times if timed else {}, {})
    here, there = ([case_on_cpu(root, name) for name, _ in times] for root in ("/a", "/b/c"))
    shards = assign_shards(here, count, durations)
    assert assign_shards(there[::-1], count, durations) == shards[::-1]
    loads = Counter(dict.fromkeys(range(1, count + 1), 0.0))
    for shard, time in zip(shards, seconds, strict=True):
        loads[shard] += time
    assert len(loads) == count
    assert not timed or max(loads.values()) - min(loads.values()) <= max(seconds) + 1e-6


def test_tests_that_share_a_compile_share_a_shard():
    tests = [case_on_cpu("/s", "unet", weights) for weights in ("seeded", "splats", "real_weights")]
    assert len(set(assign_shards(tests, 7, Durations({}, {})))) == 1


def test_the_layers_of_one_list_are_spread_over_the_shards():
    layers = cases_at(CHECKOUT / "suites/sdxl/layers/unet_1024x1024")
    assert set(assign_shards([(case, "cpu") for case in layers], 3, Durations({}, {}))) == {1, 2, 3}


def test_a_module_is_charged_to_the_first_test_that_needs_it():
    linked = case_on_cpu("/s", "loop", modules=("../unet/m.mlir", "loop.mlir"))
    tests = [linked, case_on_cpu("/s", "unet", "seeded"), case_on_cpu("/s", "unet", "splats")]
    durations = Durations({("unet", "cpu"): 60, ("loop", "cpu"): 61}, {(("loop", "cpu"), ""): 3})
    assert expected_seconds(tests, durations) == [3, 60, 0]
