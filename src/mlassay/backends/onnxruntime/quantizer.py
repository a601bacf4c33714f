"""In the worker: calibrating a model, and rewriting it with QuantizeLinear and DequantizeLinear.

These are the two halves of ONNX Runtime's `quantize_static`, called apart so that each is timed,
and so that a table can stand in for the first.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import QDQQuantizer, QuantType, calibrate, write_calibration_table

from mlassay.backends.workers.serving import CaseError, Json, Log

_MIN_MAX = calibrate.CalibrationMethod.MinMax
_TYPES = {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8}
_PROVIDERS_OPERATORS = ("Conv", "Gemm", "MatMul")
_OLDEST_OPSET, _ITS_IR_VERSION = 13, 7


class _Samples:
    def __init__(self, listing: Path) -> None:
        self._samples: Iterator[Json] = (
            {tensor["name"]: _read(listing.parent, tensor) for tensor in sample}
            for sample in json.loads(listing.read_bytes())
        )

    def get_next(self) -> Json | None:
        return next(self._samples, None)


def quantize(request: Json, output: Path, log: Log) -> list[Json]:
    """Write the tables, the quantized model or both, and count what was quantized."""
    int8, folder = request["int8"], output.parent
    operators = list(int8["operators"] if int8 else _PROVIDERS_OPERATORS)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with log.phase("quantize", "parse"):
            calibrator = _calibrator(request, operators, Path(scratch))
            model = _with_shapes(Path(scratch, "model.onnx"))
        found = sum(node.op_type in operators for node in model.graph.node)
        needed, _ = calibrator.select_tensors_to_calibrate(model)
        if not needed:
            return [{"precision": "int8", "found": 0, "lowered": 0}]
        if "samples" in request:
            with log.phase("quantize", "calibrate (holds a compile of its own)"):
                calibrator.collect_data(_Samples(Path(request["samples"])))
                ranges = calibrator.compute_data()
                _write_tables(ranges, folder)
        else:
            ranges = _given_ranges(request["ranges"], needed)
    if not int8:
        return []
    with log.phase("quantize", "quantize to int8"):
        quantizer = QDQQuantizer(
            model,
            per_channel=int8["per_channel"],
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=_TYPES[int8["activations"]],
            tensors_range=ranges,
            nodes_to_quantize=[],
            nodes_to_exclude=[],
            op_types_to_quantize=operators,
            extra_options={"ActivationSymmetric": int8["symmetric"]},
        )
        graph = quantizer.quantize_model().graph
        _save(quantizer.model.model, output, request["external_data"])
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    lowered = sum(node.op_type in operators and node.input[0] in restored for node in graph.node)
    return [{"precision": "int8", "found": found, "lowered": lowered}]


def _calibrator(request: Json, operators: list[str], scratch: Path) -> Any:
    # It writes files beside the model, which may lie in a suite or in the cache.
    _save(_upgraded(onnx.load(request["model"])), scratch / "model.onnx", request["external_data"])
    return calibrate.create_calibrator(
        scratch / "model.onnx",
        operators,
        augmented_model_path=str(scratch / "augmented.onnx"),
        calibrate_method=_MIN_MAX,
        use_external_data_format=request["external_data"],
    )


def _upgraded(model: Any) -> Any:
    """Raise an old opset to the first whose quantizers take a scale for each channel."""
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if not 0 < opset < _OLDEST_OPSET:
        return model
    # Old models list their weights as inputs too, and an input is not quantized as a weight.
    weights = {tensor.name for tensor in model.graph.initializer}
    for info in [info for info in model.graph.input if info.name in weights]:
        model.graph.input.remove(info)
    model.ir_version = max(model.ir_version, _ITS_IR_VERSION)
    return onnx.version_converter.convert_version(model, _OLDEST_OPSET)


def _with_shapes(path: Path) -> Any:
    onnx.shape_inference.infer_shapes_path(str(path))
    return onnx.load(path)


def _save(model: Any, path: Path, external: bool) -> None:
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")


def _write_tables(ranges: Any, folder: Path) -> None:
    # The writer keeps only the upper end of a range, and readers take that for the magnitude.
    limits = {name: float(np.abs(data.range_value).max()) for name, data in ranges.items()}
    write_calibration_table(_symmetric(limits), dir=str(folder))


def _given_ranges(path: str, needed: set[str]) -> Any:
    limits = json.loads(Path(path).read_bytes())
    if missing := sorted(needed - limits.keys()):
        raise CaseError(
            f"the calibration table lacks {len(missing)} of the model's tensors: "
            f"{', '.join(missing[:5])}"
        )
    return _symmetric({name: limits[name] for name in needed})


def _symmetric(limits: dict[str, float]) -> Any:
    ranges = {
        name: (np.array(-limit, np.float32), np.array(limit, np.float32))
        for name, limit in limits.items()
    }
    return calibrate.TensorsData(_MIN_MAX, ranges)


def _read(folder: Path, tensor: Json) -> Any:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor["onnx_type"])
    return np.fromfile(folder / tensor["file"], dtype).reshape(tensor["shape"])
