"""Getting a case ready for int8: a quantized model, or a table for the MIGraphX provider.

A calibration table holds, for each tensor, the largest magnitude that it takes.
"""

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from mlassay.backends import quantization
from mlassay.backends.interface import Int8Plan
from mlassay.backends.job import Job
from mlassay.backends.onnxruntime.config import NATIVE_TABLE_OPTION, OnnxRuntimeOptions, StaticInt8
from mlassay.backends.onnxruntime.worker import QUANTIZED_FILE, RANGES_FILE
from mlassay.backends.workers.client import Worker, store_samples
from mlassay.backends.workers.serving import Json
from mlassay.cases.calibration import CASE_PLACEHOLDER, Sample
from mlassay.cases.case import OnnxModel
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_outline import Outline
from mlassay.records import Stage
from mlassay.storage.cache import CacheEntry, digest_of
from mlassay.storage.files import read_bytes, read_text, write_atomically

TABLE_FILES = ("calibration.flatbuffers", "calibration.cache", "calibration.json")
"""What ONNX Runtime writes. The MIGraphX provider reads the first."""
_CHECKSUMS_FILE = "calibration.sha256"
"""Tells the tables that may be replaced from those that the user has edited or put there."""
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


@dataclass(frozen=True)
class SessionSource:
    """What a session is made from."""

    model: OnnxModel
    data_files: tuple[Path, ...]
    table: Path | None = None


@dataclass(frozen=True)
class Int8Preparation:
    """Calibrates a model or reads a table, then quantizes. Each step is cached alone."""

    options: OnnxRuntimeOptions
    base: Path
    """The config's folder."""
    worker: Worker
    stack: Any
    """Identifies the quantizer in cache keys."""

    def prepare(self, job: Job, model: OnnxModel, outline: Outline) -> SessionSource:
        options = self.options
        if quantization.is_quantized(outline):
            quantization.note_already_quantized(job)
            return SessionSource(model, outline.data_files)
        float_nodes = options.float_nodes_of(job.case)
        if options.table is None:
            samples = quantization.int8_samples(job, options.calibration, self.base)
            source = self.quantize(job, model, outline, samples, float_nodes)
            self._export_tables(job, source)
            return source
        job.enter(Stage.QUANTIZE)
        path = self._table_path(job, options.table)
        table = self.read_table(path)
        if options.int8:
            return self.quantize(job, model, outline, table, float_nodes)
        return SessionSource(model, outline.data_files, path)

    def read_table(self, path: Path) -> CalibrationTable:
        table, native = read_table(path), self.options.is_on(NATIVE_TABLE_OPTION)
        # The provider goes by its option alone, and reads flatbuffers without checking them.
        wanted = TableFormat.TENSORRT if native else TableFormat.FLATBUFFERS
        if self.options.provider_quantizes and table.format is not wanted:
            raise BadFileError(
                f"{path} has {table.format} format, but with {NATIVE_TABLE_OPTION} "
                f"{'on' if native else 'off'} the provider reads {wanted}"
            )
        return table

    def plan(self, job: Job, model: OnnxModel, outline: Outline) -> Int8Plan:
        options, int8 = self.options, self.options.int8
        if int8 is None:  # The provider quantizes as MIGraphX does.
            return Int8Plan(samples=quantization.int8_samples(job, options.calibration, self.base))
        if int8.table:
            samples = []
            ranges = _store_ranges(job, self.read_table(self._table_path(job, int8.table)))
        else:
            samples = quantization.int8_samples(job, options.calibration, self.base)
            ranges = self._calibrate(job, model, outline, samples)
        return Int8Plan(
            samples=samples,
            ranges=json.loads((ranges.folder / RANGES_FILE).read_bytes()),
            operators=int8.operators,
            symmetric=int8.symmetric,
            per_channel=int8.per_channel,
            rounds_in_place=True,
            float_nodes=options.float_nodes_of(job.case),
        )

    def quantize(
        self,
        job: Job,
        model: OnnxModel,
        outline: Outline,
        given: list[Sample] | CalibrationTable,
        float_nodes: Sequence[str] = (),
    ) -> SessionSource:
        table = None
        if isinstance(given, CalibrationTable):
            ranges = _store_ranges(job, given)
        else:
            ranges = self._calibrate(job, model, outline, given)
            table = ranges.folder / TABLE_FILES[0]
        if self.options.int8 is None:
            return SessionSource(model, outline.data_files, table)
        settings = self._settings(outline) | {
            "int8": self.options.int8.model_dump(),
            "float_nodes": list(float_nodes),
        }
        request = settings | {"model": str(model.path), "ranges": str(ranges.folder / RANGES_FILE)}
        key = [self.stack, settings, model.digest, ranges.digests[RANGES_FILE]]
        entry, reply = self.worker.call_once(job, "quantize", request, key)
        quantization.check_lowering(job, reply["counts"], outline)
        names = [name for name in sorted(entry.digests) if name.startswith(QUANTIZED_FILE)]
        digest = digest_of([entry.digests[name] for name in names])
        data_files = tuple(entry.folder / name for name in names[1:])
        return SessionSource(OnnxModel(entry.folder / QUANTIZED_FILE, digest), data_files, table)

    def _calibrate(
        self, job: Job, model: OnnxModel, outline: Outline, samples: list[Sample]
    ) -> CacheEntry:
        """Return the entry with the ranges and the tables. They hold whichever nodes stay float."""
        job.enter(Stage.QUANTIZE)
        listing = store_samples(job, samples, outline)
        method = self.options.calibration.model_dump(include={"method", "percentile"})
        settings = self._settings(outline) | method
        request = settings | {"model": str(model.path), "samples": str(listing)}
        key = [self.stack, settings, model.digest, listing.parent.name]
        entry, _ = self.worker.call_once(job, "calibrate", request, key)
        if TABLE_FILES[0] not in entry.digests:
            nothing = {"precision": "int8", "found": 0, "lowered": 0}
            quantization.check_lowering(job, [nothing], outline)
        return entry

    def _settings(self, outline: Outline) -> Json:
        int8 = self.options.int8 or StaticInt8()
        return {
            "operators": list(int8.operators),
            "per_channel": int8.per_channel,
            "external_data": bool(outline.data_files),
        }

    def _table_path(self, job: Job, table: str) -> Path:
        return self.base / table.replace(CASE_PLACEHOLDER, job.case.name)

    def _export_tables(self, job: Job, source: SessionSource) -> None:
        if self.options.write_tables_to and source.table:
            folder = self.base / self.options.write_tables_to / job.case.name.lstrip("/")
            written = folder / _CHECKSUMS_FILE
            ours = read_text(written).splitlines() if written.is_file() else []
            new = _checksums(job, source.table.parent)
            if set(_checksums(job, folder)) - {*ours, *new}:
                job.warnings.append(
                    f"the tables in {folder} are kept, since they are not as mlassay wrote them"
                )
                return
            folder.mkdir(parents=True, exist_ok=True)
            for name in TABLE_FILES:
                write_atomically(folder / name, source.table.with_name(name).read_bytes())
            write_atomically(written, "\n".join([*new, ""]))


def _checksums(job: Job, folder: Path) -> list[str]:
    """Return a line for each table in the folder, as `sha256sum` prints it."""
    present = [name for name in TABLE_FILES if (folder / name).exists()]
    return [f"{job.cache.file_digest(folder / name)}  {name}" for name in present]


def _store_ranges(job: Job, table: CalibrationTable) -> CacheEntry:
    def build(folder: Path) -> None:
        ranges = {name: (-limit, limit) for name, limit in table.limits.items()}
        (folder / RANGES_FILE).write_text(json.dumps(ranges))

    return job.cache.entry("calibration", ["mlassay_ranges_v2", table.limits], build)


def read_table(path: Path) -> CalibrationTable:
    data = read_bytes(path)
    try:
        table = _parse_table(data)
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


def _parse_table(data: bytes) -> CalibrationTable:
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
