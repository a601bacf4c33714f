"""Layer lists made from MIOpenDriver commands, from models and from SDXL."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from mlassay.adding.miopen import read_commands
from mlassay.adding.model_layers import case_layers
from mlassay.cases.layers.mlir_form import mlir_text
from mlassay.cases.layers.onnx_form import onnx_model
from mlassay.cases.layers.operations import Attention, Conv, GroupNorm, LayerNorm, Matmul
from mlassay.cases.walk import cases_at, find_cases
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.storage.cache import Cache

SDXL = Path(__file__).parents[2] / "suites" / "sdxl"
LINE = "convfp16 -n 2 -c 8 -H 12 -W 10 -k 4 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -m conv -g 1 -F 1"
IMAGE = {"batch": 2, "channels": 8, "height": 12, "width": 10}
CONV = Conv(**IMAGE, filters=4, kernel=(3, 1), padding=(1, 0), stride=(2, 1))


def counts(folder):
    return {case.operation: case.count for case in cases_at(folder) if not case.skip}


def read(tmp_path, text):
    (tmp_path / "log").write_bytes(text.encode())
    return read_commands(tmp_path / "log")


sizes, taps = st.integers(7, 999), st.tuples(st.integers(1, 3), st.integers(1, 3))
CONVS = st.builds(
    Conv,
    **dict.fromkeys(["batch", "channels", "height", "width", "filters"], sizes),
    **dict.fromkeys(["kernel", "stride", "padding", "dilation"], taps),
    layout=st.sampled_from(Conv.layouts),
    bias=st.booleans(),
)
AS_KEPT = [
    "{}",
    "./bin/MIOpenDriver {} -t 1 -V 0 -S -1  # the slow one",
    "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {}",
    "\x1b[32m2026-01-02 10:11:12 [rank0]: /opt/rocm/bin/MIOpenDriver {}\x1b[0m",
    "HIP_VISIBLE_DEVICES=1 $DRIVER {} 2>&1 | tee -a log",
    '  "$MIOPEN/MIOpenDriver" {} > out.txt; echo done',
    'resnet,"MIOpenDriver {}",0.31',
    "# MIOpenDriver conv -n 1 -F 1\nMIOpenDriver \\\n  {} \\\n  -t 1\n\n",
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(CONVS, st.sampled_from(AS_KEPT), st.sampled_from(["\n", "\r\n"]), st.randoms())
def test_a_command_reads_the_same_however_it_is_kept(tmp_path_factory, conv, form, end, random):
    values = [*list(conv.sizes.values())[:-1], int(conv.bias), 1]
    options = [
        f"-{letter} {value}" for letter, value in zip("ncHWkyxuvpqljbF", values, strict=True)
    ]
    options += [f"--{part}_layout {conv.layout.upper()}" for part in ("in", "fil", "out")]
    random.shuffle(options)
    text = form.format("convfp16 " + random.choice([" ", "\t", "  "]).join(options)) + "\n"
    found = read(tmp_path_factory.getbasetemp(), 2 * text.replace("\n", end))
    assert (found.counts, found.skips) == ({conv: 2}, {})


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*LINE.split(), "0", "-1", "$N", "\n", "\\", "#", "²", "-F"])))
def test_any_words_give_layers_or_a_message(tmp_path_factory, words):
    try:
        found = read(tmp_path_factory.getbasetemp(), " ".join(["conv", *words]))
    except BadFileError:
        return
    assert all(layer.flops > 0 for layer in found.counts)
    assert found.counts or found.skips


@pytest.mark.parametrize(
    ("line", "reason", "has_forward"),
    [
        (f"{LINE} -F 4", "backward", False),
        (f"{LINE} -F 0", "backward", True),
        (f"{LINE} -m trans -Y 1", "transposed", False),
        (f"{LINE} --spatial_dim 3 --in_d 4 -# 1", "3-D", False),
        (f"{LINE} --in_layout NHWC", "all NHWC", False),
        (f"{LINE} --in_cast_type fp8", "--in_cast_type is not read", False),
        ("MIOpenDriver bnormfp16 -n 2 -c 3", "only conv, convfp16", False),
    ],
)
def test_what_cannot_be_tested_is_a_skip_that_says_so(tmp_path, line, reason, has_forward):
    found = read(tmp_path, f"# shapes\n{line}\n{line}\n")
    ((name, why),) = found.skips.items()
    assert name.startswith("line_2_")
    assert reason in why
    assert found.counts == ({CONV: 2} if has_forward else {})


@pytest.mark.parametrize("fault", ["-n $N", "-n 0", "-k", "-g 3", "-y 99"])
def test_a_bad_command_names_its_line_and_nothing_is_written(command, tmp_path, fault):
    (tmp_path / "shapes.sh").write_text(f"{LINE}\n{LINE} {fault}\n")
    printed = command("add", "shapes.sh", "--to", "list")
    assert printed.code == 4
    assert "shapes.sh:2: " in printed.err
    assert not (tmp_path / "list").exists()


def test_a_list_is_replaced_only_with_force(command, tmp_path):
    (tmp_path / "shapes").write_text(f"     12 {LINE}\n")
    assert command("add", "shapes", "--to", "list").code == 0
    (tmp_path / "shapes").write_text(LINE)
    assert "--force" in command("add", "shapes", "--to", "list").err
    assert counts(tmp_path / "list") == {CONV: 12}
    assert command("add", "shapes", "--to", "list", "--force").code == 0
    assert counts(tmp_path / "list") == {CONV: 1}


@pytest.mark.parametrize("suffix", [".onnx", ".mlir"])
@pytest.mark.parametrize(
    "layer",
    [
        replace(CONV, bias=True, activation="relu", groups=2, dilation=(1, 2)),
        replace(CONV, dtype="i8", bias=True),
        Matmul(m=5, n=6, k=7, layout="nt", bias=True, activation="gelu"),
        Matmul(batch=3, m=5, n=6, k=7, layout="tn", dtype="f32"),
        Attention(batch=2, heads=4, queries=5, keys=6, head_size=8, mask="additive"),
        GroupNorm(**IMAGE, groups=4, bias=True, activation="silu"),
        LayerNorm(m=5, n=6, bias=True),
    ],
    ids=lambda layer: layer.name,
)
def test_a_layers_own_program_reads_back_as_that_layer(command, tmp_path, layer, suffix):
    content = (
        onnx_model(layer).SerializeToString() if suffix == ".onnx" else mlir_text(layer).encode()
    )
    (tmp_path / f"model{suffix}").write_bytes(content)
    assert command("add", f"model{suffix}", "--layers", "--to", "list").code == 0
    assert counts(tmp_path / "list") == {layer: 1}


def test_sizes_that_the_graph_computes_come_from_a_run(command, tmp_path):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 6, 4])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    build = GraphBuilder(helper.make_graph([], "main", [x], [y]), "v")
    rows = build("Reshape", "x", build("Neg", build("Neg", np.array([-1, 8]))))
    weight = np.ones((8, 8), np.float32)
    rows = build("MatMul", build("MatMul", rows, weight), weight)
    build("Einsum", rows, rows, equation="ab,cb->ac", output="y")
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(
        helper.make_model(build.graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx"
    )

    printed = command("add", "m.onnx", "--layers", "--dim", "batch=5", "--to", "net")
    assert "skipped einsum_15x8xf32_15x8xf32: a layer list has no kind of layer" in printed.out
    assert counts(tmp_path / "net") == {Matmul(dtype="f32", m=15, n=8, k=8): 2}
    assert cases_at(tmp_path / "net")[0].layer.model == "net"


def test_named_linalg_operations_are_read(command, tmp_path):
    x, w, y = "tensor<1x9x9x4xf32>", "tensor<3x3x4x8xf32>", "tensor<1x4x4x8xf32>"
    a, b, c = "tensor<2x3xf32>", "tensor<3x5xf32>", "tensor<2x5xf32>"
    (tmp_path / "m.mlir").write_text(
        f"""func.func @main(%x: {x}, %w: {w}, %y: {y}, %a: {a}, %b: {b}, %c: {c}) -> ({y}, {c}) {{
          %0 = linalg.conv_2d_nhwc_hwcf {{strides = dense<2> : tensor<2xi64>}}
            ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
          %1 = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
          return %0, %1 : {y}, {c}
        }}"""
    )
    command("add", "m.mlir", "--layers", "--to", "list")
    assert [case.variant for case in cases_at(tmp_path / "list")] == [
        "conv3x3_f32_n1_h9_w9_c4_k8_stride2_nhwc",
        "matmul_f32_m2_n5_k3",
    ]


@pytest.mark.parametrize("name", ["unet_f16", "prompt_encoder", "vae_decoder"])
def test_both_forms_of_a_model_have_the_same_work(tmp_path, name):
    def work(case):
        found, total = case_layers(case, Cache(tmp_path)), Counter()
        assert not found.skips
        for layer, count in found.counts.items():
            total[layer.op] += count * layer.flops
        return total

    case = cases_at(SDXL / "tiny" / name)[0]
    assert len(work(case)) >= 3
    assert work(case.onnx_form()) == work(case)


@pytest.mark.slow
def test_the_bundled_lists_are_those_of_the_graphs(command, tmp_path):
    assert command("export", "sdxl/layers/vae_decoder", "--to", "made").code == 0
    made = list((tmp_path / "made").glob("*/layers.json"))
    assert len(made) == 5
    for file in made:
        assert file.read_text() == (SDXL / "layers" / file.parent.name / file.name).read_text()


@pytest.mark.slow
def test_a_scaled_list_is_that_of_the_unet_exported_at_that_size(tmp_path):
    exported = case_layers(cases_at(SDXL / "full/unet_1216x832")[0], Cache(tmp_path))
    assert exported.counts == counts(SDXL / "layers/unet_1216x832")


def test_the_layers_run_only_on_request(tmp_path):
    assert not any(case.layer for case in find_cases([SDXL], Cache(tmp_path)))
    assert all(case.layer for case in find_cases([SDXL / "layers"], Cache(tmp_path)))
