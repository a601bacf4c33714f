import re

import numpy as np
import pytest
from iree.runtime import ParameterIndex

from harness import run_cases
from mlassay.graphs.mlir_graph import MlirGraph
from mlassay.references.noise import limit_for, nudged, rounding_step
from support import CHECKOUT, write_case, write_config, write_faulty_tools
from triage.faults import CHAIN, SPARSE_MFMA, values, write_chain, write_edited_block

LAYERS = ("bisect", "layers", "case", "--to", "piece")
ONNX_DIALECT = """\
!wide = !torch.vtensor<[2,128],f16>
!narrow = !torch.vtensor<[2,32],f16>
util.global private @w = #flow.parameter.named<"m"::"head.proj.weight"> : tensor<32x128xf16>
func.func @graph(%x: !wide) -> !narrow attributes {torch.onnx_meta.opset_version = 17 : si64} {
  %a = torch.operator "onnx.Neg"(%x) : (!wide) -> !wide
  %raw = util.global.load @w : tensor<32x128xf16>
  %w = torch_c.from_builtin_tensor %raw : tensor<32x128xf16> -> !torch.vtensor<[32,128],f16>
  %b = torch.operator "onnx.Gemm"(%a, %w) {torch.onnx.transB = 1 : si64}
      : (!wide, !torch.vtensor<[32,128],f16>) -> !narrow
  return %b : !narrow
}
"""
TO_INTEGERS = """\
func.func @main(%x: tensor<4xf32>) -> tensor<4xi32> {
  %size = math.absf %x : tensor<4xf32>
  %whole = arith.fptosi %size : tensor<4xf32> to tensor<4xi32>
  return %whole : tensor<4xi32>
}
"""
LINALG = """\
func.func @main(%x: tensor<?x4xf32>, %bias: f32) -> tensor<?x4xf32> {
  %zero = arith.constant 0 : index
  %size = math.absf %x : tensor<?x4xf32>
  %rows = tensor.dim %size, %zero : tensor<?x4xf32>
  %empty = tensor.empty(%rows) : tensor<?x4xf32>
  %sum = linalg.map ins(%size : tensor<?x4xf32>) outs(%empty : tensor<?x4xf32>)
    (%in: f32, %unused: f32) {
      %moved = arith.addf %in, %bias : f32
      linalg.yield %moved : f32
    }
  return %sum : tensor<?x4xf32>
}
"""


def operators(done, tmp_path):
    """Return those of the piece's layers."""
    assert done.code == 0, done.output
    network = MlirGraph(tmp_path / "piece/model.mlir", None).network
    return [network.nodes[layer].operator for layer in network.layers]


@pytest.mark.slow
def test_an_edited_copy_of_a_bundled_case_is_traced_to_the_operation(command, tmp_path):
    write_edited_block(tmp_path / "case")
    done = command(*LAYERS)
    assert operators(done, tmp_path) == ["torch.aten.sub.Tensor"]
    assert "torch.aten.sub.Tensor in conv_norm_out (model.mlir:" in done.output
    assert "2x320x16x16xf32 -> 2x320x16x16xf32\n" in done.output
    assert "weight conv_norm_out.bias 320xf16\n" in done.output
    assert re.search(r"kernel \S+_dispatch_0_elementwise", done.output)
    assert "Found in 4 compiles" in done.output
    (weights := ParameterIndex()).load("piece/unet.irpa")
    assert [name for name, _ in weights.items()] == ["conv_norm_out.bias"]

    (record,) = run_cases(tmp_path / "piece", "iree_cpu_default")
    assert record.failure.cause == "wrong numbers"
    assert command("repro", "piece").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edited", "found"),
    [
        ((*CHAIN[:2], "math.log", CHAIN[3]), ["math.log"]),
        ((*CHAIN[:2], "math.sin", *CHAIN[2:]), ["math.sin", "math.exp"]),
    ],
)
def test_a_changed_or_added_operation_is_found_inside_a_call(command, tmp_path, edited, found):
    write_chain(tmp_path / "case", edited)
    write_chain(tmp_path / "right")
    done = command(*LAYERS, "--reference", "right")
    assert operators(done, tmp_path) == found
    assert f"  {', '.join(found)} (model.mlir:" in done.output


@pytest.mark.slow
def test_a_build_that_fuses_wrongly_is_held_against_the_cpu(command, tmp_path):
    """It drops a square root, but only where that is fused into an exponential."""
    write_chain(tmp_path / "case")
    fused = 'grep -q "math.sqrt" "$1" && grep -q "math.exp" "$1" && ! grep -q "return .*," "$1"'
    swap = f'sed s/math.sqrt/math.absf/ "$1" > {tmp_path}/bad.mlir; shift'
    write_faulty_tools(
        tmp_path / "bin", f'if {fused}; then {swap}; exec "$real" {tmp_path}/bad.mlir "$@"; fi'
    )
    done = command(*LAYERS, "--iree-bin-dir", "bin")
    assert operators(done, tmp_path) == ["math.sqrt", "math.exp"]
    assert "likely in their fusion" in done.output


@pytest.mark.slow
def test_a_lone_module_that_does_not_compile_is_reduced_with_no_device(command, tmp_path):
    (tmp_path / "model.mlir").write_text(ONNX_DIALECT)
    gfx90a = ("--config-files", "iree_gfx90a_default", "--skip-all-runs")
    done = command("bisect", "layers", "model.mlir", "--to", "piece", *gfx90a)
    assert operators(done, tmp_path) == ["onnx.Gemm"]
    assert "onnx.Gemm in head.proj (model.mlir:8, 2 of 2)" in done.output
    (record,) = run_cases(tmp_path / "piece", "iree_gfx90a_default", skip_all_runs=True)
    assert SPARSE_MFMA in record.failure.cause
    assert run_cases(tmp_path / "piece", "iree_cpu_default")[0].extent == "ran unchecked"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "says"), [("kill -SEGV $$", "SIGSEGV"), ("exec sleep 99", "timed out")]
)
def test_a_crash_or_a_hang_of_the_compiler_is_reduced(command, tmp_path, fault, says):
    write_chain(tmp_path / "case", CHAIN[:2])
    write_faulty_tools(tmp_path / "bin", f'grep -q math.absf "$1" && {fault}')
    done = command(*LAYERS, "--iree-bin-dir", "bin", "--timeout=2")
    assert operators(done, tmp_path) == ["math.absf"]
    assert says in done.output


@pytest.mark.slow
def test_a_piece_that_crashes_when_run_gets_the_inputs_that_it_had(command, tmp_path):
    write_case(tmp_path / "case", "--input=4xf32=-1 2 -3 4", TO_INTEGERS)
    runtime = write_faulty_tools(tmp_path / "bin") / "iree-run-module"
    has_that_kernel = 'for x; do grep -aqs f32xi32 -- "${x#--module=}" && kill -SEGV $$; done'
    runtime.write_text(runtime.read_text().replace("\n", f"\n{has_that_kernel}\n", 1))
    assert operators(command(*LAYERS, "--iree-bin-dir", "bin"), tmp_path) == ["arith.fptosi"]
    assert list(np.load("piece/input_0.npy")) == [1, 2, 3, 4]


def test_a_region_keeps_what_it_reads_and_a_shape_is_no_layer(tmp_path):
    (source := tmp_path / "model.mlir").write_text(LINALG)
    graph = MlirGraph(source, "main")
    _, last = graph.network.layers
    source.write_text(graph.piece(graph.network.cut([last])))
    piece = MlirGraph(source, "main").network
    assert [node.operator for node in piece.nodes] == [
        "arith.constant",
        "tensor.dim",
        "tensor.empty",
        "linalg.map",
    ]
    assert [str(piece.types.get(name)) for name in piece.inputs] == ["?x4xf32", "None"]


def test_every_window_of_a_bundled_model_is_a_valid_module(tmp_path):
    graph = MlirGraph(CHECKOUT / "suites/sdxl/tiny/prompt_encoder/model.mlir", "main")
    network, layers = graph.network, 0
    for part in network.split(network.layers, 7):
        (source := tmp_path / "piece.mlir").write_text(graph.piece(network.cut(part)))
        layers += len(MlirGraph(source, "main").network.layers)
    assert layers == len(network.layers)


@pytest.mark.slow
def test_a_reference_that_cannot_tell_is_refused_with_the_reason(command, tmp_path):
    write_chain(tmp_path / "case", CHAIN[:1])
    write_case(tmp_path / "other", source=LINALG, flags="--input=1x4xf32=0\n--input=1")
    for arguments, code, says in [
        ((), 4, "the reference, iree_cpu_default, is what fails"),
        (("--reference", "other"), 4, "it takes other inputs"),
        (("--reference-config", write_config(tmp_path / "c.json")), 1, "The reference fails too"),
    ]:
        done = command(*LAYERS, *arguments)
        assert (done.code, says in done.output) == (code, True), done.output
    assert not (tmp_path / "piece").exists()


def test_a_mask_does_not_loosen_the_limit_and_noise_gets_none():
    scores = values("scores", (64, 64), np.float16)
    scores[:, ::3] = -60000.5
    step = rounding_step(scores.dtype)
    limit = limit_for(scores, nudged(scores, 0), step)
    assert limit.atol < 0.01
    assert limit_for(scores, values("noise", (64, 64), np.float16), step) is None
    assert np.array_equal(nudged(whole := np.float32([667, 0]), 0), whole)
