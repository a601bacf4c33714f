"""The bundled ONNX cases as data: their checks can fail, and they are what they claim to be."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from mlassay.cases.case import FileFinder
from mlassay.cases.case_json import JsonCase
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.values import load_reference, made_input
from mlassay.cases.walk import walk_folders
from mlassay.graphs.onnx_graphs import external_data, external_tensors, read_graph
from mlassay.numerics.compare import compare
from mlassay.numerics.element_types import is_integer
from mlassay.storage.cache import Cache
from support import right_answer

SUITES = Path(__file__).parents[2] / "suites"
CASES = {
    "/".join(filter(None, [case.name, case.variant])): case
    for _, _, cases in walk_folders(SUITES, SuiteFinder([SUITES], SUITES), unrequested=True)
    for case in cases
    if isinstance(case, JsonCase)
    if case.onnx and case.variant not in ("splats", "real_weights")
}
CHECKS = {
    f"{name}-{output.name}-{precision}": (case, output, precision)
    for name, case in CASES.items()
    for output in case.document.outputs or case.document.weights["seeded"].outputs
    for precision in output.tolerances or ["exact"]
}
INT8 = ("int8", "quantized")


def graph_of(name):
    return read_graph(CASES[name].folder / CASES[name].onnx)


def wrong_answers(right, precision):
    yield "zeros", np.zeros_like(right)
    if (squeezed := right.squeeze()).ndim > 1:
        yield "transposed", squeezed.swapaxes(-1, -2).reshape(right.shape)
    elif right.size > 1:
        yield "reversed, as one row is its own transpose", np.flip(right)
    spoilt = right.copy()
    spoilt.flat[-1] = spoilt.flat[-1] ^ 1 if is_integer(right.dtype) else np.nan
    yield "one NaN, or one wrong integer", spoilt
    if not is_integer(right.dtype):
        for factor in (0.5, 1.5) if precision in INT8 else (0.95, 1.05):
            yield f"scaled by {factor}", np.asarray(right * factor, right.dtype)


@pytest.mark.parametrize("key", CHECKS)
def test_the_check_accepts_the_right_answer_and_no_wrong_one(key, tmp_path):
    case, output, precision = CHECKS[key]
    reference = load_reference(output, precision, FileFinder(case, Cache(tmp_path)))
    right = right_answer(reference)
    assert compare(right, reference).matches
    for what, answer in wrong_answers(right, precision):
        problem = compare(answer, reference).problem
        assert problem in ("wrong numbers", "wrong integers", "NaN or infinity"), what


def test_every_simulated_tolerance_is_the_multiple_that_it_states():
    for case, output, precision in CHECKS.values():
        if precision == "exact" or (case.suite.name, precision) == (
            "sdxl",
            case.document.precision,
        ):
            continue
        tolerance = output.tolerances[precision]
        largest, relative_l2 = map(float, re.findall(r"error, (\S+),", tolerance.basis))
        assert tolerance.atol == pytest.approx(4 * largest, rel=0.06)
        margin = 2 if precision in INT8 else 4
        assert tolerance.relative_l2 == pytest.approx(margin * relative_l2, rel=0.06)


@pytest.mark.parametrize("name", [name for name in CASES if "_integer/" in name])
def test_an_integer_reference_is_the_sum_that_the_standard_defines(name):
    case, graph = CASES[name], graph_of(name).graph
    constants = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
    x, (weights, *points) = made_input(case.document.inputs[0]), constants
    assert case.folder.name.startswith(f"{x.dtype}_{weights.dtype}_")
    assert all(point.any() for point in points)
    x_point, weight_point = (np.asarray(point, np.int64) for point in points or (0, 0))
    if graph.node[0].op_type == "MatMulInteger":
        expected = (x - x_point) @ (weights - weight_point)
    else:
        padded = np.pad(x - x_point, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = sliding_window_view(padded, (3, 3), (2, 3))
        kernel = weights - weight_point.reshape(-1, 1, 1, 1)
        expected = np.einsum("nchwij,ocij->nohw", windows, kernel)
    assert np.array_equal(np.load(case.folder / case.document.outputs[0].file), expected)


def test_the_small_bert_gathers_by_seeded_segment_ids():
    document = CASES["quantization/float/bert"].document
    segments = document.inputs[2]
    nodes = graph_of("quantization/float/bert").graph.node
    assert [node.op_type for node in nodes if segments.name in node.input] == ["Gather"]
    assert set(made_input(segments).ravel()) == {0, 1}
    assert {"f32", "f16", "int8"} <= document.outputs[0].tolerances.keys()


@pytest.mark.parametrize(
    ("name", "operator", "count"),
    [
        ("resnet50/int8", "DequantizeLinear", 3 * 53 - 4 + 2),  # Four shortcuts share an input.
        ("bert_base/int8", "DequantizeLinear", 12 * (6 + 4)),
        ("distilgpt2/int8", "MatMulInteger", 6 * 4),
    ],
)
def test_every_weighted_product_of_an_int8_model_is_quantized(name, operator, count):
    assert [node.op_type for node in graph_of(f"models/{name}").graph.node].count(operator) == count


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("models/")])
def test_a_pretrained_model_takes_its_weights_from_one_pinned_commit(name):
    ((file, remote),) = CASES[name].remote_files.items()
    assert re.fullmatch(r"hf://[\w./-]+@[0-9a-f]{40}/model\.safetensors", remote.url)
    assert {external_data(t)["location"] for t in external_tensors(graph_of(name))} == {file}


@pytest.mark.parametrize(("suite", "limit"), [("quantization", 1e6), ("models", 8e6)])
def test_the_suite_is_small(suite, limit):
    files = [path for path in (SUITES / suite).rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in files) < limit


def test_no_graph_names_a_source_file():
    for case in CASES.values():
        assert not re.search(rb"\w\.py\b|site-packages", (case.folder / case.onnx).read_bytes())
