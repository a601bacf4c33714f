import json
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from backends.onnx_support import write_onnx_case
from mlassay.backends.onnxruntime.backend import OnnxRuntimeBackend
from mlassay.cases.case_file import ParameterManifest, seeded_checksum
from support import CHECKOUT, write_config
from triage.faults import (
    APPROXIMATE,
    GFX90A,
    SPARSE_MFMA,
    values,
    watch_leases,
    write_gelu,
    write_linears,
    write_ort_config,
)

LAYERS = ("bisect", "layers", "case", "--to", "piece")
ORT = ("--config-files", "onnxruntime_cpu_default")


def piece_of(done, tmp_path):
    assert done.code == 0, done.output
    return onnx.load(tmp_path / "piece/model.onnx").graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unet", "name"),
    [
        ("unet_8x8", "mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight"),
        ("unet_f16", "mid_block.resnets.0.conv1.weight"),  # The next norm all but cancels it.
    ],
)
def test_a_wrong_weight_in_mid_unet_is_found_within_12_compiles(mlassay, tmp_path, unet, name):
    shutil.copytree(CHECKOUT / "suites/sdxl/tiny" / unet, tmp_path / "case")
    path = tmp_path / "case/unet.parameters.json"
    manifest = json.loads(path.read_text())
    next(item for item in manifest["parameters"] if item["name"] == name)["spread"] *= 1.3
    changed = ParameterManifest.model_validate(manifest)
    manifest["sha256"] = seeded_checksum(changed.parameters, changed.seed)
    path.write_text(json.dumps(manifest))

    done = mlassay(*LAYERS, *ORT)
    assert (done.code, "--reference" in done.output) == (4, True)
    done = mlassay(*LAYERS, *ORT, "--reference", unet)
    piece = piece_of(done, tmp_path)
    assert len(piece.node) <= 2
    assert f"unet.{name}" in [w.name for w in piece.initializer]
    assert name in done.output
    assert int(re.search(r"Found in (\d+) compiles", done.output)[1]) <= 12
    assert mlassay("run", "piece", *ORT).record.failure.cause == "wrong numbers"


@pytest.mark.slow
def test_a_compile_failure_is_reduced_to_the_node_that_has_it(mlassay, tmp_path):
    write_linears(tmp_path / "case", [16, 48, 128, 32, 16], np.float16)
    gfx90a = ("--config-files", "iree_gfx90a_default", "--skip-all-runs")
    done = mlassay(*LAYERS, *gfx90a)
    assert [node.name for node in piece_of(done, tmp_path).node] == ["linear2"]
    assert done.output.endswith(f"mlassay repro piece {' '.join(gfx90a)}\n")
    assert SPARSE_MFMA in mlassay("run", "piece", *gfx90a).record.failure.cause
    assert mlassay("run", "piece", *ORT).record.extent == "verified"
    assert "not an empty folder" in mlassay(*LAYERS, *gfx90a).output


@pytest.mark.slow
def test_the_command_for_a_piece_keeps_the_flags_that_named_its_case(mlassay, tmp_path):
    write_linears(tmp_path / "case", [128, 32], np.float16)
    old, new = (f"--iree-rocm-target={chip}" for chip in ("gfx90a", "gfx942"))
    own = [{"cases": ["case"], "iree_compile_flags": [old]}]
    write_config(tmp_path / "c.json", iree_compile_flags=[GFX90A[0], new], case_flags=own)
    done = mlassay(*LAYERS, "--config-files", "c.json", "--skip-all-runs")
    assert mlassay(*done.output.splitlines()[-1].split()[1:]).code == 0


@pytest.mark.slow
def test_a_fault_that_exposing_hides_is_said_to_be_so(mlassay, tmp_path):
    write_gelu(tmp_path / "case")
    done = mlassay(*LAYERS, "--config-files", write_ort_config(tmp_path / "c.json", **APPROXIMATE))
    names = [node.name for node in piece_of(done, tmp_path).node]
    assert names[-5:] == ["scaled", "erf", "shifted", "doubled", "gelu"]
    assert "negated" not in names
    assert "hides the fault" in done.output


def test_shapes_become_constants_and_a_branch_keeps_what_it_reads(mlassay, tmp_path):
    def branch(operator):
        result = helper.make_tensor_value_info("chosen", TensorProto.FLOAT, (4, 6))
        node = helper.make_node(operator, ["shaped", "w"], ["chosen"])
        return helper.make_graph([node], operator, [], [result])

    nodes = [
        helper.make_node("Abs", ["given"], ["size"]),
        helper.make_node("Shape", ["size"], ["shape"]),
        helper.make_node("Flatten", ["size"], ["flat"], axis=0),
        helper.make_node("Reshape", ["flat", "shape"], ["shaped"]),
        helper.make_node("If", ["on"], ["y"], then_branch=branch("Mul"), else_branch=branch("Add")),
    ]
    given, weight = values("given", (4, 6)), values("w", (6,))
    for folder, factor in (("case", 2), ("right", 1)):
        constants = {"w": factor * weight, "on": np.array(True)}
        outputs = {"y": abs(given) * weight}
        write_onnx_case(tmp_path / folder, nodes, {"given": given}, outputs, constants)
    piece = piece_of(mlassay(*LAYERS, *ORT, "--reference", "right"), tmp_path)
    assert ([n.op_type for n in piece.node], [i.name for i in piece.input]) == (["If"], ["shaped"])
    np.testing.assert_array_equal(np.load(tmp_path / "piece/input_0.npy"), abs(given))


def test_what_cannot_be_bisected_is_refused(mlassay, tmp_path):
    write_linears(tmp_path / "case", [8, 8])
    done = mlassay(*LAYERS, *ORT)
    assert (done.code, "does not fail here" in done.output) == (1, True)
    assert not (tmp_path / "piece").exists()


@pytest.mark.slow
def test_another_stack_can_be_the_reference_of_a_model_with_external_weights(mlassay, tmp_path):
    for name, planted in (("case", "w1"), ("right", None)):
        path = write_linears(tmp_path / name, [32, 32, 32], planted=planted) / "model.onnx"
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    done = mlassay(*LAYERS, "--reference", "right", "--reference-config", ORT[1])
    assert [node.name for node in piece_of(done, tmp_path).node] == ["linear1"]


@pytest.mark.slow
def test_the_reference_is_compiled_under_the_gpus_lease(mlassay, tmp_path, monkeypatch):
    write_gelu(tmp_path / "case")
    write_ort_config(tmp_path / "c.json", **APPROXIMATE)
    held = watch_leases(monkeypatch, OnnxRuntimeBackend)
    done = mlassay(*LAYERS, "--config-files", "c.json", "--reference-config", ORT[1])
    assert done.code == 0, done.output
    assert set(held) == {True}
