"""The layer list: its file, its shapes, and the references that a small layer gives a large one."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlassay.backends.quantization import accepts
from mlassay.cases.case import FileFinder
from mlassay.cases.layers.folding import fold
from mlassay.cases.layers.layer_list import MOST_SHAPES, list_text
from mlassay.cases.layers.onnx_form import onnx_model
from mlassay.cases.layers.operations import Attention, Conv, GroupNorm, LayerNorm, Matmul
from mlassay.cases.walk import cases_at, find_cases
from mlassay.numerics.compare import compare
from mlassay.records import Extent, read_results
from mlassay.references.evaluator import Evaluator
from mlassay.storage.cache import Cache

MATMUL = {"op": "matmul", "m": 100, "n": 300, "k": 33}
CONV = {"op": "conv", "channels": 4, "height": 40, "width": 30, "filters": 6, "kernel": 3}
ATTENTION = {"op": "attention", "heads": 4, "queries": 50, "head_size": 16}
NORM = {"op": "group_norm", "channels": 8, "height": 32, "width": 24, "groups": 4}


def listed(folder, *rows, **keys):
    folder.mkdir(exist_ok=True)
    lines = ",\n".join(map(json.dumps, rows))
    head = json.dumps({"file_format": "mlassay_layers_v1", **keys})[:-1]
    (folder / "layers.json").write_text(f'{head}, "layers": [\n{lines}]}}')
    return cases_at(folder)


def names(cases):
    return [case.variant for case in cases]


def test_lists_give_every_combination_and_a_repeated_shape_is_one_test(tmp_path):
    row = MATMUL | {"m": [1, 2], "layout": ["nn", "nt"], "bias": True}
    cases = listed(tmp_path, row, row | {"m": 1, "layout": "nn", "count": 4})
    assert {case.variant: case.layer.count for case in cases} == {
        "matmul_f16_m1_n300_k33_bias": 5,
        "matmul_f16_m2_n300_k33_bias": 1,
        "matmul_f16_m1_n300_k33_nt_bias": 1,
        "matmul_f16_m2_n300_k33_nt_bias": 1,
    }


def test_a_family_is_one_layer_at_any_size(tmp_path):
    row = ATTENTION | {"queries": [988, 1024]}
    layers = [case.layer for case in listed(tmp_path, row, row | {"keys": 77}, model="unet")]
    assert [(layer.family, layer.size) for layer in layers] == [
        ("self_attention_f16_h4_d16", "b1_q988"),
        ("self_attention_f16_h4_d16", "b1_q1024"),
        ("cross_attention_f16_k77_h4_d16", "b1_q988"),
        ("cross_attention_f16_k77_h4_d16", "b1_q1024"),
    ]
    assert (layers[2].flops, layers[2].model) == (4 * 4 * 988 * 77 * 16, "unet")


def test_drawn_sizes_are_awkward_and_more_samples_keep_the_names(tmp_path):
    row = MATMUL | {"m": {"from": 20, "to": 5000}}
    many = listed(tmp_path, row | {"samples": 100})
    sizes = [case.operation.m for case in many]
    assert sizes[:4] == [1319, 5000, 20, 2377]
    assert names(listed(tmp_path, row | {"samples": 10})) == names(many[:10])
    assert names(listed(tmp_path, row | {"samples": 10, "seed": 1})) != names(many[:10])
    assert (len(set(sizes)), min(sizes), max(sizes)) == (100, 20, 5000)
    assert sum(size % 8 in (7, 0, 1) for size in sizes) > 55  # By chance, 38.


def test_collecting_many_shapes_makes_nothing(tmp_path):
    listed(tmp_path / "list", MATMUL | {"m": list(range(1, 101)), "n": list(range(1, 101))})
    assert len(set(names(find_cases([tmp_path], Cache(tmp_path / "cache"))))) == 10_000
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (MATMUL | {"hieght": 3}, ":3: unknown key 'layers[1].hieght'; did you mean 'height'?"),
        (MATMUL | {"heads": 3}, ":3: layers[1]: matmul has no 'heads'"),
        ({"op": "matmul", "m": 3}, "matmul needs 'n', 'k'"),
        (MATMUL | {"m": 0}, "layers[1].m: 0 is not a whole number"),
        (MATMUL | {"m": []}, "at least one value"),
        (MATMUL | {"dtype": "fp16"}, "did you mean 'f16'?"),
        (MATMUL | {"layout": "nhwc"}, ":3: layers[1]: the layouts of matmul are nn, nt"),
        (MATMUL | {"m": {"from": 1, "to": 9}}, "give 'samples' with a range"),
        (MATMUL | {"m": {"from": 1, "to": 9}, "samples": 10}, "only 9 of 10 shapes"),
        (MATMUL | {"m": {"from": 1, "to": 10**9}, "samples": 10**9}, f"limit is {MOST_SHAPES:,}"),
        (MATMUL | {key: list(range(1, 1001)) for key in "mnk"}, "it has 1,000,000,001 shapes"),
        (CONV | {"kernel": "3,1"}, 'a height and width, as "7x1"'),
        (CONV | {"kernel": 41}, "the kernel is larger than the padded input"),
        (ATTENTION | {"dtype": "i8"}, "the types of attention are f32, f16, bf16"),
        ({"skip": "why"}, "give 'skip' and 'name' together"),
    ],
)
def test_a_bad_row_is_an_error_that_names_its_line(tmp_path, row, message):
    (case,) = listed(tmp_path, MATMUL, row)
    assert message in case.problem


def test_a_layer_too_large_to_hold_is_a_skip(tmp_path):
    (case,) = listed(tmp_path, MATMUL | {"m": 2**20, "n": 2**20})
    assert "over 536,870,912 elements" in case.skip


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def layers(kind, **sizes):
    shared = {"dtype": st.just("f32"), "layout": st.sampled_from(kind.layouts)}
    return st.builds(kind, **shared, **sizes)


few, some, many = st.integers(1, 9), st.integers(13, 70), st.integers(3, 300)
image = {"batch": few, "height": some, "width": some, "bias": st.booleans()}
taps = {"kernel": pairs(1, 5), "stride": pairs(1, 3), "padding": pairs(0, 4)}
masks = st.sampled_from(["none", "causal", "boolean", "additive"])
heads = {"heads": st.just(4), "kv_heads": st.sampled_from([1, 2, 4]), "head_size": few}
LAYERS = st.one_of(
    layers(Conv, **image, **taps, dilation=pairs(1, 3), channels=few, filters=some),
    layers(Conv, **image, **taps, channels=st.just(4), filters=st.just(62), groups=st.just(2)),
    layers(Matmul, batch=few, m=some, n=many, k=few, bias=st.booleans()),
    layers(Attention, **heads, batch=few, queries=some, keys=some, mask=masks),
    layers(GroupNorm, **image, channels=st.just(6), groups=st.sampled_from([1, 2, 6])),
    layers(LayerNorm, m=many, n=many, bias=st.booleans()),
)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(LAYERS)
def test_the_repeated_result_is_that_of_the_whole_layer(layer):
    def result(operation, inputs):
        return Evaluator(Path(layer.name), onnx_model(operation), inputs).run()[0]["y"]

    folding = fold(layer)
    small, repeats = (
        result(folding.small, folding.small_inputs()),
        folding.repeats(folding.small.result),
    )
    whole = result(layer, folding.large_inputs())
    np.testing.assert_allclose(repeats.unfold(small), whole.ravel(), atol=1e-4)
    np.testing.assert_array_equal(repeats.fold(repeats.unfold(small)), small)
    np.testing.assert_allclose(repeats.mean(repeats.unfold(small)), small, rtol=1e-6)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(LAYERS, min_size=1, max_size=5, unique=True))
def test_a_written_list_reads_back_with_a_name_for_each_layer(tmp_path_factory, drawn):
    folder, counts = tmp_path_factory.mktemp("list"), {x: n for n, x in enumerate(drawn, 1)}
    (folder / "layers.json").write_text(list_text(counts, {"line_3": 'a "reason"'}, "Made."))
    *cases, skipped = cases_at(folder)
    assert {case.operation: case.count for case in cases} == counts
    assert len(set(names(cases))) == len(drawn)
    assert (skipped.variant, skipped.skip) == ("line_3", 'a "reason"')


def test_a_fault_in_any_copy_is_found_at_its_own_place(tmp_path):
    (case,) = listed(tmp_path, MATMUL)
    (check,) = case.load_invocation(FileFinder(case, Cache(tmp_path / "cache"))).references
    right = check.unfolded().values.astype(check.dtype)
    assert compare(right, check).matches

    rounded = right.copy()
    rounded[99] = np.nextafter(rounded[99], np.float16(0))
    assert compare(rounded, check).matches
    for row in (0, 99):
        wrong = right.copy()
        wrong[row, 299] += 0.1
        assert f"[{row}, 299]: got" in compare(wrong, check).details
    assert not compare(np.roll(right, 32, axis=0), check).matches
    assert compare(wrong, check.with_values(wrong)).matches
    assert not compare(right, check.with_values(wrong)).matches


@pytest.mark.parametrize(("activation", "scale"), [("none", 1.01), ("relu", 1.03)])
def test_small_values_that_are_off_together_are_found(tmp_path, activation, scale):
    (case,) = listed(tmp_path, MATMUL | {"activation": activation})
    (check,) = case.load_invocation(FileFinder(case, Cache(tmp_path / "cache"))).references
    right = check.unfolded().values
    sizes = np.abs(right)
    wrong = np.where(sizes <= np.quantile(sizes[sizes > 0], 0.1), right * scale, right)
    assert compare(right.astype(check.dtype), check).matches
    assert "the smallest 10% of the values" in compare(wrong.astype(check.dtype), check).details
    rows, columns = check.repeats.small_shape
    wrong[:rows, :columns] = right[:rows, :columns]  # The first copy alone is right.
    assert "the smallest 10% of the values" in compare(wrong.astype(check.dtype), check).details


def test_a_config_that_quantizes_takes_no_layer_even_with_a_bound_of_its_own(tmp_path):
    (case,) = listed(tmp_path, MATMUL)
    assert [accepts(case, precision, 0.1) for precision in ("int8", "f16")] == [False, True]


@pytest.mark.slow
def test_each_kind_verifies_on_both_stacks(mlassay, tmp_path):
    listed(
        tmp_path / "list",
        CONV
        | {"layout": "nhwc", "stride": "2x1", "padding": 1, "bias": True, "activation": "relu"},
        MATMUL | {"dtype": "i8", "layout": "nt", "bias": True, "activation": "gelu"},
        ATTENTION | {"kv_heads": 2, "keys": 20, "mask": "boolean", "layout": "bshd"},
        NORM | {"bias": True, "activation": "silu"},
    )
    configs = ["iree_cpu_default", "onnxruntime_cpu_default"]
    done = mlassay(
        "run", "-v", "list", "--config-files", *configs, "--results-file", "results.json"
    )
    records = read_results(tmp_path / "results.json").records
    assert [record.extent for record in records] == 8 * [Extent.VERIFIED]
    assert all(f"iB  {record.label}" in done.output for record in records)  # Each has its own size.
    assert {record.layer.kind for record in records} == {
        "conv",
        "matmul",
        "attention",
        "group_norm",
    }
