"""The reader of calibration tables, against ONNX Runtime's own writer and TensorRT's format."""

import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import calibrate, write_calibration_table

from mlassay.backends.onnxruntime.int8 import TABLE_FILES, read_table
from mlassay.errors import BadFileError

names = st.text("ab01_/.: ", max_size=12).map(lambda middle: f"t{middle}0")
tables = st.dictionaries(names, st.floats(0, 2.0**20, width=32), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def write_tables(limits, folder):
    ranges = {name: (np.float32(-limit), np.float32(limit)) for name, limit in limits.items()}
    ranges = {name: tuple(map(np.array, ends)) for name, ends in ranges.items()}
    data = calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, ranges)
    write_calibration_table(data, dir=str(folder))


@settings(max_examples=25)
@given(tables)
def test_all_that_onnx_runtime_writes_is_read_back(folder, limits):
    write_tables(limits, folder)
    assert [read_table(folder / name).limits for name in TABLE_FILES] == [limits] * 3


@settings(max_examples=25)
@given(tables, st.sampled_from(["\n", "\r\n"]))
def test_tensorrt_gives_the_bits_of_a_scale(folder, scales, line_end):
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    (path := folder / "trt").write_bytes(line_end.join(["TRT-7103-Entropy", *lines, ""]).encode())
    assert read_table(path).limits == {name: 127 * scale for name, scale in scales.items()}


@given(st.sampled_from(TABLE_FILES), st.integers(0, 200), st.binary(max_size=4))
def test_a_damaged_table_is_refused_or_holds_usable_ranges(folder, name, place, noise):
    write_tables({"input": 1.5, "output": 2.5}, folder)
    whole = (path := folder / name).read_bytes()
    path.write_bytes(whole[:place] + noise + whole[place + 4 :])
    with suppress(BadFileError):
        assert all(0 <= limit < np.inf for limit in read_table(path).limits.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no tensor"),
        ("TRT-8601\n", "no tensor"),
        ("TRT-8601\nx: 7fc00000\n", "gives 'x' the magnitude nan"),
        ("TRT-8601\nx 3c800000\n", "is not a calibration table"),
        ("x -1\n", "gives 'x' the magnitude -1"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, message):
    (path := tmp_path / "table").write_text(text)
    with pytest.raises(BadFileError, match=message):
        read_table(path)
