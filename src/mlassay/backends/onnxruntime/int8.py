"""Getting a case ready for int8: a quantized model, or a table for the MIGraphX provider."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlassay.backends import quantization
from mlassay.backends.job import Job
from mlassay.backends.onnxruntime.calibration_tables import (
    TABLE_FILES,
    CalibrationTable,
    TableFormat,
    read_table,
)
from mlassay.backends.onnxruntime.config import NATIVE_TABLE_OPTION, OnnxRuntimeOptions
from mlassay.backends.onnxruntime.worker import QUANTIZED_FILE
from mlassay.backends.workers.client import Worker
from mlassay.backends.workers.tensors import store_samples
from mlassay.records import Stage
from mlassay.spec.calibration import CASE_PLACEHOLDER, Sample
from mlassay.spec.cases import OnnxModel
from mlassay.system.cache import digest_of
from mlassay.system.errors import BadFileError
from mlassay.tensors.onnx_outline import Outline

_RANGES_FILE = "ranges.json"


@dataclass(frozen=True)
class Source:
    """What a session is made from."""

    model: OnnxModel
    data_files: tuple[Path, ...]
    table: Path | None = None


@dataclass(frozen=True)
class Int8:
    options: OnnxRuntimeOptions
    base: Path
    """The config's folder."""
    worker: Worker
    stack: Any
    """Identifies the quantizer in cache keys."""

    def prepare(self, job: Job, model: OnnxModel, outline: Outline) -> Source:
        options = self.options
        if quantization.is_quantized(outline):
            quantization.note_already_quantized(job)
            return Source(model, outline.data_files)
        if options.provider_quantizes:
            job.warnings.append("the provider quantizes out of sight, so that is not checked")
        if options.table is None:
            samples = quantization.int8_samples(job, options.calibration, self.base)
            source = self.quantize(job, model, outline, samples)
            self._export_tables(job, source)
            return source
        job.enter(Stage.QUANTIZE)
        path = self.base / options.table.replace(CASE_PLACEHOLDER, job.case.name)
        table = self.read_table(path)
        if options.int8:
            return self.quantize(job, model, outline, table)
        return Source(model, outline.data_files, path)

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

    def quantize(
        self, job: Job, model: OnnxModel, outline: Outline, given: list[Sample] | CalibrationTable
    ) -> Source:
        job.enter(Stage.QUANTIZE)
        is_table, int8 = isinstance(given, CalibrationTable), self.options.int8
        data = (
            _store_ranges(job, given)
            if isinstance(given, CalibrationTable)
            else store_samples(job, given, outline)
        )
        settings = {"int8": int8 and int8.model_dump(), "external_data": bool(outline.data_files)}
        request = settings | {
            "model": str(model.path),
            "ranges" if is_table else "samples": str(data),
        }
        key = [self.stack, settings, model.digest, data.parent.name]
        entry, reply = self.worker.call_once(job, "quantize", request, key)
        quantization.check_lowering(job, reply["counts"], outline)
        table = None if is_table else entry.folder / TABLE_FILES[0]
        if int8 is None:
            return Source(model, outline.data_files, table)
        names = [name for name in sorted(entry.digests) if name.startswith(QUANTIZED_FILE)]
        digest = digest_of([entry.digests[name] for name in names])
        data_files = tuple(entry.folder / name for name in names[1:])
        return Source(OnnxModel(entry.folder / QUANTIZED_FILE, digest), data_files, table)

    def _export_tables(self, job: Job, source: Source) -> None:
        if self.options.write_tables_to and source.table:
            folder = self.base / self.options.write_tables_to / job.case.name.lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            for name in TABLE_FILES:
                shutil.copyfile(source.table.with_name(name), folder / name)


def _store_ranges(job: Job, table: CalibrationTable) -> Path:
    def build(folder: Path) -> None:
        (folder / _RANGES_FILE).write_text(json.dumps(table.limits))

    key = ["mlassay_ranges_v1", table.limits]
    return job.cache.entry("calibration", key, build).folder / _RANGES_FILE
