"""Writing a case with `CaseBuilder`."""

import numpy as np
import pytest
from pydantic import ValidationError

from mlassay.cases.builder import CaseBuilder, read_case, seeded_input, seeded_samples

X = np.arange(4, dtype=np.float32)


def test_given_inputs_get_files_and_seeded_ones_vary_in_calibration(tmp_path):
    inputs = {"seeded": seeded_input("seeded", (4,), "f32", 0, 1), "given": X}
    case = CaseBuilder({"m.mlir": b"module {}"}, modules=["m.mlir"])
    case.set_inputs(inputs)
    case.write(tmp_path)
    seeded, given = read_case(tmp_path).inputs
    assert seeded == inputs["seeded"]
    assert np.array_equal(np.load(tmp_path / given.file), X)

    first, second, *_ = seeded_samples(inputs)
    assert not np.array_equal(first[0], second[0])
    assert first[1] is second[1] is X


def test_editing_keeps_the_other_keys_and_an_invalid_edit_replaces_nothing(tmp_path):
    keys = {"$schema": "case.schema.json", "modules": ["m.mlir"]}
    CaseBuilder({"m.mlir": b"old"}, **keys).write(tmp_path)
    CaseBuilder.editing(tmp_path).copy(description="Edited.").write(tmp_path)
    document = read_case(tmp_path)
    assert (document.json_schema, document.description) == ("case.schema.json", "Edited.")

    invalid = CaseBuilder.editing(tmp_path).copy(modules=[])
    invalid.files["m.mlir"] = b"new"
    with pytest.raises(ValidationError):
        invalid.write(tmp_path)
    assert (read_case(tmp_path), (tmp_path / "m.mlir").read_bytes()) == (document, b"old")
