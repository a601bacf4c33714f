"""Reading calibration tables: for each tensor, the largest magnitude that it takes."""

import json
import math
import struct
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from mlassay.errors import BadFileError
from mlassay.storage.files import read_bytes

TABLE_FILES = ("calibration.flatbuffers", "calibration.cache", "calibration.json")
"""What ONNX Runtime writes. The MIGraphX provider reads the first."""
_INT8_LIMIT = 127


class TableFormat(StrEnum):
    FLATBUFFERS = "ONNX Runtime's flatbuffers"
    TEXT = "ONNX Runtime's text"
    JSON = "ONNX Runtime's JSON"
    TENSORRT = "TensorRT's"


@dataclass(frozen=True)
class CalibrationTable:
    format: TableFormat
    limits: dict[str, float]


def read_table(path: Path) -> CalibrationTable:
    data = read_bytes(path)
    try:
        table = _parse(data)
    except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
        raise BadFileError(
            f"{path} is not a calibration table of ONNX Runtime or TensorRT: {error}"
        ) from error
    if not table.limits:
        raise BadFileError(f"{path} is a calibration table with no tensor in it")
    for name, limit in table.limits.items():
        if not 0 <= limit < math.inf:
            raise BadFileError(f"{path} gives '{name}' the magnitude {limit}")
    return table


def _parse(data: bytes) -> CalibrationTable:
    if b"\0" in data:
        return CalibrationTable(TableFormat.FLATBUFFERS, _flatbuffers_limits(data))
    text = data.decode("utf-8-sig")
    lines = [line for line in text.replace("\r\n", "\n").split("\n") if line.strip()]
    if text.startswith("TRT-"):
        # Each value is the scale, as the bits of an f32. A name may itself hold colons.
        pairs = [line.rsplit(":", 1) for line in lines[1:]]
        return CalibrationTable(
            TableFormat.TENSORRT, {name: _INT8_LIMIT * _f32(bits) for name, bits in pairs}
        )
    if text.lstrip().startswith("{"):
        ends = json.loads(text)["data"]
        limits = {
            name: max(map(_magnitude, (e["lowest"], e["highest"]))) for name, e in ends.items()
        }
        return CalibrationTable(TableFormat.JSON, limits)
    pairs = [line.rsplit(None, 1) for line in lines]
    return CalibrationTable(TableFormat.TEXT, {name: float(limit) for name, limit in pairs})


def _flatbuffers_limits(data: bytes) -> dict[str, float]:
    from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

    table = TrtTable.GetRootAs(data, 0)
    entries = map(table.Dict, range(table.DictLength()))
    return {entry.Key().decode(): float(entry.Value()) for entry in entries}


def _f32(bits: str) -> float:
    return float(struct.unpack("<f", struct.pack("<I", int(bits, 16)))[0])


def _magnitude(end: dict[str, float | list[float]]) -> float:
    values = end["data"]
    return max(map(abs, values if isinstance(values, list) else [values]))
