"""`mlassay export` for the suites of ONNX cases, and graphs that leave their weights out."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from mlassay.cases.builder import CaseBuilder, by_name, read_case, seeded_input
from mlassay.cases.values import made_input
from mlassay.recipes.selection import bundled_suite
from mlassay.references.int8 import calibrate, dynamic_int8, static_int8

BUNDLED = bundled_suite().with_name("quantization")
IMAGE = seeded_input("x", (3, 4, 8, 8), "f32", 0.0, 2.0)


@pytest.mark.slow
def test_the_quantization_suite_is_what_the_export_makes(export, suite):
    assert not export("quantization")
    names = {file.parent.relative_to(suite) for file in suite.rglob("case.json")}
    assert names == {file.parent.relative_to(BUNDLED) for file in BUNDLED.rglob("case.json")}
    for made, kept in ((suite / name, BUNDLED / name) for name in names):
        assert onnx.load(made / "model.onnx") == onnx.load(kept / "model.onnx")
        assert read_case(made).inputs == read_case(kept).inputs
        for new, old in zip(read_case(made).outputs, read_case(kept).outputs, strict=True):
            assert new.tolerances.keys() == old.tolerances.keys()
            atol = old.tolerances[read_case(kept).precision].atol if old.tolerances else 0
            np.testing.assert_allclose(np.load(made / new.file), np.load(kept / old.file), 0, atol)


def test_one_folder_takes_one_suite(export, suite):
    assert "--to names one suite" in export("quantization/float", "tiny")
    assert "did you mean 'float/bert'" in export("quantization/float/bart")
    assert not suite.exists()


@pytest.fixture(scope="module")
def network(torch, tmp_path_factory):
    """A graph without weights, PyTorch's result, and a way to evaluate the graph and its kin."""
    from mlassay.adding.torch_export import traced, weightless_graph

    torch.manual_seed(0)
    nn, folder = torch.nn, tmp_path_factory.mktemp("network")
    module = nn.Sequential(
        nn.Conv2d(4, 32, 3, padding=1), nn.ReLU(), nn.Flatten(2), nn.Linear(64, 48)
    )
    state = {f"stored.{name}": tensor.numpy() for name, tensor in module.state_dict().items()}
    save_file(state, folder / "w.safetensors")
    origins = {name: ("w.safetensors", f"stored.{name}") for name in module.state_dict()}
    program = traced(module, [torch.ones(2, 4, 8, 8)], dynamic_batch=True)
    graph = weightless_graph(program, ["x"], ["y"], origins)
    case = CaseBuilder(onnx="m.onnx", dynamic_shapes=True)

    def evaluator(model):
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return case.evaluator(by_name([IMAGE]), folder)

    return graph, module(torch.from_numpy(made_input(IMAGE))).detach().numpy(), evaluator


def error_of(evaluator, expected):
    return np.linalg.norm(evaluator.run()[0]["y"] - expected) / np.linalg.norm(expected)


@pytest.mark.slow
def test_a_graph_without_weights_gives_pytorchs_result_with_them(network):
    graph, expected, evaluator = network
    assert graph.ByteSize() < 2000
    assert error_of(evaluator(graph), expected) < 1e-6


@pytest.mark.parametrize("quantize", [static_int8, dynamic_int8])
def test_a_quantized_graph_is_near_the_original_and_not_the_same(network, quantize):
    graph, expected, evaluator = network
    quantized = quantize(graph, calibrate(graph, evaluator(graph)))
    assert 1e-3 < error_of(evaluator(quantized), expected) < 3e-2
