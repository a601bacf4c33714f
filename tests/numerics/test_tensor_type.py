"""Declared tensor types: reading them from MLIR, and what they accept."""

import pytest

from mlassay.numerics.tensor_type import TensorType


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("tensor<?x4xf32>", "?x4xf32"),
        ("tensor<i1>", "i1"),
        ("tensor<2xcomplex<f32>>", "2xcf64"),
        ("!torch.vtensor<[3,?],si64>", "3x?xi64"),
        ("tensor<*xf32>", "None"),
        ("tensor<2xindex>", "None"),
        ("i32", "None"),
    ],
)
def test_mlir_types_are_read(text, spelled):
    assert str(TensorType.from_mlir(text)) == spelled


@pytest.mark.parametrize(
    ("shape", "dtype", "accepted"),
    [
        ((2, 4), "f32", True),
        (("batch", 4), "f32", True),
        (None, "f32", True),
        (("batch", 5), "f32", False),
        (("batch",), "f32", False),
        (None, "f16", False),
    ],
)
def test_a_dynamic_dimension_accepts_any_size(shape, dtype, accepted):
    assert TensorType(shape, dtype).accepts(TensorType((2, 4), "f32")) == accepted
