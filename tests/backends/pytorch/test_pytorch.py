import json
import subprocess
import sys

import pytest

from harness import run_cases
from mlassay.backends.interface import Toolchains
from mlassay.cases.layers.case import read_cases
from mlassay.cases.suite import Suite
from mlassay.errors import UnfitError
from mlassay.records import LOADED_CODE_DIGEST, Extent, FailureKind, Outcome, SkipKind
from mlassay.storage.cache import Cache
from support import CHECKOUT, write_case

pytestmark = pytest.mark.slow

EAGER = "pytorch_cpu_eager"
VECTOR = "!torch.vtensor<[4],f32>"
# max(x * [1, 2, 3, 4] + 10 + [0.5, 1, 1.5, 2]) in f16, and where that is.
CONSTANTS = f"""\
func.func @main(%x: !torch.vtensor<[?,2],f32>)
    -> (!torch.vtensor<[],f16>, !torch.vtensor<[],si64>) {{
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %half = torch.constant.int 5
  %false = torch.constant.bool false
  %rows = torch.aten.size.int %x, %zero : !torch.vtensor<[?,2],f32>, !torch.int -> !torch.int
  %count = torch.aten.mul.int %rows, %two : !torch.int, !torch.int -> !torch.int
  %shape = torch.prim.ListConstruct %count : (!torch.int) -> !torch.list<int>
  %flat = torch.aten.view %x, %shape : !torch.vtensor<[?,2],f32>, !torch.list<int> -> {VECTOR}
  %listed = torch.vtensor.literal(dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>) : {VECTOR}
  %splat = torch.vtensor.literal(dense<10.0> : tensor<4xf32>) : {VECTOR}
  %stored = torch.vtensor.literal(dense_resource<halves> : tensor<4xf32>) : {VECTOR}
  %a = torch.aten.mul.Tensor %flat, %listed : {VECTOR}, {VECTOR} -> {VECTOR}
  %b = torch.aten.add.Tensor %a, %splat, %one : {VECTOR}, {VECTOR}, !torch.int -> {VECTOR}
  %c = torch.aten.add.Tensor %b, %stored, %one : {VECTOR}, {VECTOR}, !torch.int -> {VECTOR}
  %d = torch.prims.convert_element_type %c, %half : {VECTOR}, !torch.int -> !torch.vtensor<[4],f16>
  %value, %index = torch.aten.max.dim %d, %zero, %false
    : !torch.vtensor<[4],f16>, !torch.int, !torch.bool
    -> !torch.vtensor<[],f16>, !torch.vtensor<[],si64>
  return %value, %index : !torch.vtensor<[],f16>, !torch.vtensor<[],si64>
}}
{{-# dialect_resources: {{ builtin: {{
  halves: "0x040000000000003F0000803F0000C03F00000040"
}} }} #-}}
"""
FLAGS = "--input=2x2xf32=1 2 30 4\n--expected_output=f16=101.5\n--expected_output=i64=2\n"


def unary(line):
    return f"""\
func.func @main(%x: {VECTOR}) -> {VECTOR} {{
  %negated = torch.aten.neg %x : {VECTOR} -> {VECTOR}
  %y = {line} : ({VECTOR}) -> {VECTOR}
  return %y : {VECTOR}
}}
"""


def write_pytorch_config(path, **section):
    path.write_text(json.dumps({"config_name": "mine", "pytorch": section}))
    return path


def test_a_module_runs_as_pytorchs_operators_and_each_fault_has_its_owner(tmp_path):
    write_case(tmp_path / "right", FLAGS, CONSTANTS)
    write_case(tmp_path / "wrong", FLAGS.replace("101.5", "100"), CONSTANTS)
    write_case(tmp_path / "refused", FLAGS.replace("2x2xf32=1 2", "1x2xf32="), CONSTANTS)
    write_case(tmp_path / "other_input", FLAGS.replace("2x2xf32", "2x2xi32"), CONSTANTS)
    write_case(tmp_path / "linalg")
    for name in ("onnx.Abs", "torch.aten.from_file", "torch.aten.__class__"):
        write_case(tmp_path / name, source=unary(f'torch.operator "{name}"(%negated)'))
    records = {record.case.rpartition("/")[2]: record for record in run_cases(tmp_path, EAGER)}
    assert LOADED_CODE_DIGEST not in records["right"].stack.details, "so no result is reused"

    right = records.pop("right")
    assert (right.outcome, right.extent) == (Outcome.PASSED, Extent.VERIFIED)
    assert right.stack.device == right.runner.cpu
    assert records.pop("linalg").skip_kind is SkipKind.UNSUITED
    expected = {
        "wrong": (FailureKind.WRONG_OUTPUT, "wrong numbers"),
        "refused": (FailureKind.DIAGNOSTIC, "The size of tensor a (2) must match"),
        "other_input": (FailureKind.CASE, "as i32 [2, 2], but the model takes f32"),
        "onnx.Abs": (FailureKind.CASE, "PyTorch cannot run model.mlir, which holds onnx.Abs"),
        "torch.aten.from_file": (FailureKind.CASE, "a case may not read or write files"),
        "torch.aten.__class__": (FailureKind.CASE, "does not have"),
    }
    assert records.keys() == expected.keys()
    for name, (kind, cause) in expected.items():
        assert records[name].failure.kind is kind, name
        assert cause in records[name].failure.cause


def test_sdxl_runs_with_its_weights_but_is_not_verified_by_pytorchs_own_reference():
    (record,) = run_cases(CHECKOUT / "suites/sdxl/blocks/time_embedding", EAGER)
    assert (record.outcome, record.extent) == (Outcome.PASSED, Extent.RAN_UNCHECKED)
    assert "from pytorch alone" in record.unchecked[0]
    assert [output.matches for output in record.outputs] == [True]


def test_layers_run_as_pytorchs_own_operators(tmp_path):
    from mlassay.backends.pytorch import graphs, translation

    norm = {"bias": True, "activation": "silu", "layout": "nhwc"}
    rows = [
        {"op": "group_norm", "batch": 2, "channels": 8, "height": 6, "width": 5, "groups": 4}
        | norm,
        {"op": "layer_norm", "m": 20, "n": 70, "dtype": "f32"},
        {"op": "matmul", "m": 20, "n": 30, "k": 33, "layout": "nt", "bias": True},
    ]
    listed = {"file_format": "mlassay_layers_v1", "layers": rows}
    (tmp_path / "layers.json").write_text(json.dumps(listed))
    in_resident = Toolchains({"--resident-runtime": "on"})
    for record in run_cases(tmp_path, EAGER, toolchains=in_resident):
        assert (record.extent, record.warnings) == (Extent.VERIFIED, [])
        assert "resident PyTorch" in [step.name for step in record.steps]

    def operators(source):
        (function,) = translation.translate(source).values()
        module = graphs.build_module(function, lambda node: graphs.filled(node, 1), "cpu")
        return [getattr(node.target, "__name__", "") for node in module.graph.nodes]

    cases = read_cases(tmp_path, ["layers.json"], Suite(tmp_path))
    for case, fused in zip(cases, ["group_norm", "layer_norm", "addmm"], strict=True):
        assert fused in operators(case.made_file(case.modules[0], Cache(tmp_path / "cache")))
    in_resnet = operators(CHECKOUT / "suites/sdxl/blocks/resnet/model.mlir")
    assert (in_resnet.count("group_norm"), in_resnet.count("rsqrt.default")) == (2, 0)


@pytest.mark.parametrize("config", ["pytorch_gfx90a_eager", "pytorch_sm80_eager"])
def test_a_missing_gpu_never_falls_back_to_the_cpu(tmp_path, config, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "-1")
    with pytest.raises(UnfitError, match=r"no (AMD|NVIDIA) GPU can be used"):
        run_cases(write_case(tmp_path / "case", FLAGS, CONSTANTS), config)


def test_without_torch_the_message_says_what_to_install(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    config = write_pytorch_config(tmp_path / "config.json", device="cpu", python=str(bare))
    with pytest.raises(UnfitError, match=r"pip install 'mlassay\[pytorch\]'"):
        run_cases(write_case(tmp_path / "case", FLAGS, CONSTANTS), config)


def test_the_harness_imports_neither_torch_nor_mlir():
    script = "import sys, mlassay.backends.pytorch.backend; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "iree.compiler.ir"} & set(imported)
