"""The bundled SDXL cases as data: their checks can fail, and they are what they claim to be."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import CaseFile, ParameterManifest
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.cases.values import load_reference
from mlassay.config.reading import read_document
from mlassay.graphs.onnx_graphs import dimensions, external_data, external_tensors, read_graph
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import Tensor
from mlassay.storage.cache import Cache
from support import right_answer

SUITE = Path(__file__).parents[2] / "suites" / "sdxl"
CASES = {
    file.parent.relative_to(SUITE).as_posix(): read_document(file, CaseFile)
    for file in sorted(SUITE.glob("*/*/case.json"))
}
QUANTIZED = {"tiny/unet_int8", "full/unet_int8"}
WIDE_UNET = "full/unet_1216x832"  # It is MLIR only, and takes no real weights.
OUTPUTS = {
    f"{name}-{kind}-{output.name}": (name, output)
    for name, case in CASES.items()
    for kind, weights in case.weights.items()
    for output in weights.outputs
}


def load(key, cache_folder):
    name, output = OUTPUTS[key]
    case = read_case_folder(SUITE / name, Suite(SUITE))[0]
    return load_reference(output, case.precision, FileFinder(case, Cache(cache_folder)))


@pytest.fixture(params=OUTPUTS)
def reference(request, tmp_path):
    return load(request.param, tmp_path)


def transposed(answer: Tensor) -> Tensor:
    return answer.swapaxes(-1, -2).reshape(answer.shape)


def with_one_nan(answer: Tensor) -> Tensor:
    answer.flat[1] = np.nan  # No sample holds this element.
    return answer


WRONG_ANSWERS = {
    "zeros": np.zeros_like,
    "5% larger": lambda answer: answer * 1.05,
    "5% smaller": lambda answer: answer * 0.95,
    "transposed": transposed,
    "one NaN": with_one_nan,
}


def manifest(case: str, scope: str) -> ParameterManifest:
    return read_document(SUITE / case / CASES[case].parameters[scope], ParameterManifest)


def test_the_check_accepts_the_right_answer(reference: Reference) -> None:
    assert compare(right_answer(reference), reference).matches


@pytest.mark.parametrize("spoil", WRONG_ANSWERS.values(), ids=WRONG_ANSWERS)
def test_the_check_rejects(reference: Reference, spoil: Callable[[Tensor], Tensor]) -> None:
    problem = compare(spoil(right_answer(reference)), reference).problem
    assert problem in ("wrong numbers", "NaN or infinity")


def test_the_check_rejects_one_wrong_element(reference: Reference) -> None:
    answer = right_answer(reference)
    answer.flat[0] += reference.values.std() * (2 if "int8" in reference.tolerance.basis else 1)
    elements_only = reference.tolerance.model_copy(update={"relative_l2": None})
    assert not compare(answer, replace(reference, tolerance=elements_only)).matches


@pytest.mark.parametrize("key", [key for key in OUTPUTS if "-seeded-" in key and "int8" not in key])
def test_the_tolerance_is_four_times_the_error_that_it_states(key: str) -> None:
    name, output = OUTPUTS[key]
    tolerance = output.tolerances[CASES[name].precision]
    stated = re.search(r"largest\D* (\S+), .*?relative L2\D* (\S+)[.,] ", tolerance.basis)
    assert stated
    assert tolerance.atol == pytest.approx(4 * float(stated[1]), rel=0.06)
    assert tolerance.relative_l2 == pytest.approx(4 * float(stated[2]), rel=0.06)


@pytest.mark.parametrize(
    ("group", "count", "kinds"),
    [
        ("tiny", 6, {"seeded", "splats"}),
        ("blocks", 9, {"seeded"}),
        ("full", 5, {"seeded", "splats", "real_weights"}),
    ],
)
def test_each_group_has_its_weights_and_marks(group: str, count: int, kinds: set[str]) -> None:
    in_float = {name: case for name, case in CASES.items() if "int8" not in name and case.modules}
    assert in_float.pop(WIDE_UNET).marks == ("full",)
    cases = [case for name, case in in_float.items() if name.startswith(f"{group}/")]
    assert len(cases) == count
    for case in cases:
        assert kinds <= case.weights.keys()
        assert ("full" in case.marks) == (group == "full")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scope", "count"),
    [
        ("unet", 2_567_463_684),
        ("text_encoder", 123_060_480),
        ("text_encoder_2", 694_659_840),
        ("vae", 49_490_199),
    ],
)
def test_the_full_models_have_the_size_of_sdxl(scope: str, count: int) -> None:
    parameters = manifest("full/pipeline", scope).parameters
    assert sum(math.prod(parameter.shape) for parameter in parameters) == count


def kinds_in_mlir(name):
    """Each operation, with the ranks and element types of its operands and results."""
    kinds = set()
    for line in (SUITE / name / "model.mlir").read_text().splitlines():
        if operation := re.search(r'= (torch\.[\w.]+(?: "[\w.]+")?)', line):
            types = re.findall(r"vtensor<\[([\d,]*)\],(\w+)>", line)
            kinds.add((operation[1], *((len(sizes.split(",")), dtype) for sizes, dtype in types)))
    return kinds


def kinds_of_layer(name):
    """Each parameter's path without its numbers, with its filter's size if it has one."""
    parameters = manifest(name, "unet").parameters
    return {(re.sub(r"\.\d+", "", item.name), item.shape[2:]) for item in parameters}


@pytest.mark.parametrize(("tiny", "full"), [("unet_f16", "unet"), ("unet_int8", "unet_int8")])
def test_a_tiny_unet_has_every_kind_of_operation_and_layer_of_the_full_one(tiny, full):
    assert len(kinds_in_mlir(f"full/{full}")) > 30
    assert kinds_in_mlir(f"tiny/{tiny}") == kinds_in_mlir(f"full/{full}")
    assert kinds_of_layer(f"tiny/{tiny}") == kinds_of_layer(f"full/{full}")


def test_the_tiny_onnx_unet_has_every_operator_of_the_full_one():
    tiny, full = (
        read_graph(SUITE / name / "model.onnx") for name in ("tiny/unet_f16", "full/unet")
    )
    assert {node.op_type for node in tiny.graph.node} == {node.op_type for node in full.graph.node}


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].onnx])
def test_the_onnx_form_has_the_interface_and_the_weights_of_its_case(name: str) -> None:
    case = CASES[name]
    model = read_graph(SUITE / name / str(case.onnx))
    declared = [
        (info.name, *dimensions(info)) for info in [*model.graph.input, *model.graph.output]
    ]
    assert declared == [(i.name, *i.shape) for i in [*case.inputs, *case.weights["seeded"].outputs]]
    shapes = {(s, p.name): p.shape for s in case.parameters for p in manifest(name, s).parameters}
    weights = external_tensors(model)
    # The first text model's last layer does not reach an output.
    assert len(weights) == len(shapes) - (18 if "prompt_encoder" in name else 0)
    for tensor in weights:
        where = external_data(tensor)
        assert tuple(tensor.dims) == shapes[where["location"], where["tensor"]]


def test_each_case_has_an_onnx_form() -> None:
    lacking = {name for name, case in CASES.items() if not (case.onnx or case.onnx_calls)}
    assert lacking == {WIDE_UNET, "full/unet_int8"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(QUANTIZED))
def test_a_quantized_unet_has_int8_weights_by_channel_and_static_input_scales(name: str) -> None:
    parameters = {item.name: item for item in manifest(name, "unet").parameters}
    weights = [item for item in parameters.values() if item.dtype == "i8"]
    for weight in weights:
        layer = weight.name.removesuffix(".weight")
        assert parameters[f"{layer}.weight_scale"].shape == weight.shape[:1]
        assert parameters[f"{layer}.input_scale"].shape == (1,)
    matrices = [item for item in parameters.values() if len(item.shape) > 1]
    stays_float = re.compile(r"time_emb|add_embedding|conv_in|conv_out")
    assert weights == [item for item in matrices if not stays_float.search(item.name)]


def test_nine_tenths_of_the_full_quantized_unet_are_int8():
    parameters = manifest("full/unet_int8", "unet").parameters
    in_int8 = sum(math.prod(item.shape) for item in parameters if item.dtype == "i8")
    assert in_int8 > 0.9 * sum(math.prod(item.shape) for item in parameters)


def test_the_unet_for_int8_configs_is_the_full_one_with_other_queries() -> None:
    usual, flatter = (manifest(f"full/{name}", "unet") for name in ("unet", "unet_quantizable"))
    pairs = list(zip(usual.parameters, flatter.parameters, strict=True))
    assert all(one.shape == other.shape for one, other in pairs)
    assert all((one != other) == one.name.endswith("attn1.to_q.weight") for one, other in pairs)


@pytest.mark.slow
def test_the_blocks_hold_the_weights_of_the_full_unet() -> None:
    unet = set(manifest("full/unet", "unet").parameters)
    for name in (name for name in CASES if name.startswith("blocks/")):
        assert set(manifest(name, "unet").parameters) <= unet, name


@pytest.mark.parametrize(("group", "unet"), [("tiny", "unet_f16"), ("full", "unet")])
def test_the_loop_and_the_pipeline_link_the_one_unet(group: str, unet: str) -> None:
    for name in ("scheduled_unet", "pipeline"):
        assert f"../{unet}/model.mlir" in CASES[f"{group}/{name}"].modules
    loop = (SUITE / group / "scheduled_unet" / "model.mlir").read_text()
    assert (
        loop.count("call @unet.main") == loop.partition("scf.for")[2].count("call @unet.main") == 1
    )


def test_the_suite_is_small_and_its_graphs_name_no_source_file() -> None:
    assert sum(path.stat().st_size for path in SUITE.rglob("*") if path.is_file()) < 25_000_000
    assert not [path for path in SUITE.rglob("*.mlir") if b".py" in path.read_bytes()]


@pytest.mark.slow
def test_zeroing_any_tile_of_the_full_image_is_red_even_between_the_samples(tmp_path):
    reference = load("full/vae_decoder-seeded-image", tmp_path)
    right, step = right_answer(reference), reference.sample_step
    for top, left in np.random.default_rng(0).integers(0, 1024 - 31, (100, 2)):
        answer = right.copy()
        answer[0, left % 3, top : top + 32, left : left + 32] = 0
        assert not compare(answer, reference).matches
        if top % 10 == 0:
            answer.flat[::step] = right.flat[::step]
            row = re.search(
                r"worst blocks:\n  \[0, \d, (\d+), ", compare(answer, reference).details
            )
            assert top - 1 <= int(row[1]) < top + 32
