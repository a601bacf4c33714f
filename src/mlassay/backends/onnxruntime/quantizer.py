"""In the worker: calibrating a model, and rewriting it with QuantizeLinear and DequantizeLinear.

These are the two halves of ONNX Runtime's `quantize_static`. They are separate actions, so that
each is timed and cached alone, and so that a table can stand in for the first.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import QDQQuantizer, QuantType, write_calibration_table
from onnxruntime.quantization import calibrate as calibrators

from mlassay.backends.workers.serving import CaseError, Json, Log

_TYPES = {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8}
# For entropy ONNX Runtime's default is as many bins as levels, which leaves no range to choose.
_BINS = {"percentile": 2048, "entropy": 512}
# The first opsets with QuantizeLinear as it is now, with a scale for each channel, and for f16.
_OPSET, _OPSET_PER_CHANNEL, _OPSET_F16 = 11, 13, 19
_INITIALIZERS_APART = 4


class _OneSample:
    """A calibrator keeps every tensor of all that it is given at once, so it gets one at a time."""

    def __init__(self, folder: Path, tensors: list[Json]) -> None:
        self._left = [{tensor["name"]: _read(folder, tensor) for tensor in tensors}]

    def get_next(self) -> Json | None:
        return self._left.pop() if self._left else None


class _Histograms(calibrators.HistogramCollector):  # type: ignore[misc]
    def collect(self, tensors: Json) -> None:
        """In f32, since f16 has too few values for the edges of so many bins."""
        super().collect({name: np.asarray(runs, np.float32) for name, runs in tensors.items()})


def calibrate(request: Json, output: Path, log: Log) -> None:
    """Write each tensor's range to `output`, and ONNX Runtime's tables beside it."""
    listing, ranges = Path(request["samples"]), {}
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        with log.phase("quantize", "parse"):
            calibrator = _calibrator(request, Path(scratch))
            needed, _ = calibrator.select_tensors_to_calibrate(calibrator.model)
        if needed:
            with log.phase("quantize", "compile for calibrating"):
                _start_session(calibrator)
            with log.phase("quantize", "calibrate"):
                for sample in json.loads(listing.read_bytes()):
                    calibrator.collect_data(_OneSample(listing.parent, sample))
                for name, data in calibrator.compute_data().items():
                    ranges[name] = [np.asarray(end).item() for end in data.range_value]
                _write_tables(ranges, output.parent)
    output.write_text(json.dumps(ranges))


def quantize(request: Json, output: Path, log: Log) -> list[Json]:
    """Write the quantized model, and count what was to be quantized and what was."""
    int8, operators, kept = request["int8"], request["operators"], request["float_nodes"]
    with log.phase("quantize", "parse"), tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        reader = calibrators.CalibraterBase(_prepared(request, Path(scratch)), operators)
        model = reader.model
        needed, infos = reader.select_tensors_to_calibrate(model)
    names = {node.name for node in model.graph.node if node.op_type in operators}
    if unknown := sorted(set(kept) - names):
        raise CaseError(
            f"'float_nodes' names '{unknown[0]}', but the model has no such node among its "
            f"{', '.join(operators)}; 'mlassay sensitivity' lists them"
        )
    wanted = names - set(kept)
    if not (needed and wanted):
        return [{"precision": "int8", "found": 0, "lowered": 0}]
    with log.phase("quantize", "quantize to int8"):
        quantizer = QDQQuantizer(
            model,
            per_channel=int8["per_channel"],
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=_TYPES[int8["activations"]],
            tensors_range=_given_ranges(request["ranges"], {name: infos[name] for name in needed}),
            nodes_to_quantize=[],
            nodes_to_exclude=kept,
            op_types_to_quantize=operators,
            extra_options={"ActivationSymmetric": int8["symmetric"]},
        )
        graph = quantizer.quantize_model().graph
        _save(quantizer.model.model, output, request["external_data"])
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    lowered = sum(node.name in wanted and node.input[0] in restored for node in graph.node)
    return [{"precision": "int8", "found": len(wanted), "lowered": lowered}]


def _prepared(request: Json, scratch: Path) -> Path:
    """Return a copy to work on: the library writes beside a model, which may lie in a suite."""
    source = Path(request["model"])
    model = _upgraded(onnx.load(source, load_external_data=False), request["per_channel"])
    for node in model.graph.node:
        node.name = node.name or next(filter(None, node.output))  # Nodes are excluded by name.
    onnx.load_external_data_for_model(model, str(source.parent))
    _save(model, scratch / "model.onnx", request["external_data"])
    return scratch / "model.onnx"


def _upgraded(model: Any, per_channel: bool) -> Any:
    """Return the model in an opset that can hold its quantizers."""
    graph = model.graph
    types = {info.type.tensor_type.elem_type for info in graph.input}
    types |= {tensor.data_type for tensor in graph.initializer}
    needed = _OPSET_PER_CHANNEL if per_channel else _OPSET
    if onnx.TensorProto.FLOAT16 in types:
        needed = _OPSET_F16
    if any(o.domain in ("", "ai.onnx") and o.version < needed for o in model.opset_import):
        model = onnx.version_converter.convert_version(model, needed)
    if model.ir_version < _INITIALIZERS_APART:  # Until then, every weight had to be an input too.
        weights = {tensor.name for tensor in model.graph.initializer}
        for info in [info for info in model.graph.input if info.name in weights]:
            model.graph.input.remove(info)
        model.ir_version = _INITIALIZERS_APART
    return model


def _calibrator(request: Json, scratch: Path) -> Any:
    arguments = _prepared(request, scratch), request["operators"], str(scratch / "augmented.onnx")
    options = {"use_external_data_format": request["external_data"]}
    method = request["method"]
    if method == "min_max":
        return calibrators.MinMaxCalibrater(*arguments, **options)
    if method == "percentile":
        calibrator = calibrators.PercentileCalibrater(*arguments, **options)
    else:
        calibrator = calibrators.EntropyCalibrater(*arguments, **options)
    calibrator.collector = _Histograms(
        method,
        symmetric=method == "percentile",
        num_bins=_BINS[method],
        num_quantized_bins=calibrator.num_quantized_bins,
        percentile=request["percentile"],
        scenario=calibrator.scenario,
    )
    return calibrator


def _start_session(calibrator: Any) -> None:
    calibrator.augment_graph()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the default order the reductions can come last, and every tensor is kept until then.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    calibrator.infer_session = ort.InferenceSession(
        calibrator.augmented_model_path, options, ["CPUExecutionProvider"]
    )


def _save(model: Any, path: Path, external: bool) -> None:
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")


def _write_tables(ranges: Json, folder: Path) -> None:
    # The writer keeps only the upper end of a range, and readers take that for the magnitude.
    limits = {name: np.abs(ends, dtype=np.float32).max() for name, ends in ranges.items()}
    symmetric = {name: (np.array(-limit), np.array(limit)) for name, limit in limits.items()}
    write_calibration_table(_tensors_data(symmetric), dir=str(folder))


def _given_ranges(path: str, needed: Json) -> Any:
    """`needed` holds the ONNX type of each tensor, by its name. A scale must be of that type."""
    ranges = json.loads(Path(path).read_bytes())
    if missing := sorted(needed.keys() - ranges.keys()):
        raise CaseError(
            f"the calibration table lacks {len(missing)} of the model's tensors: "
            f"{', '.join(missing[:5])}"
        )
    typed = {}
    for name, info in needed.items():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        typed[name] = tuple(np.array(end, dtype) for end in ranges[name])
    return _tensors_data(typed)


def _tensors_data(ranges: Json) -> Any:
    return calibrators.TensorsData(calibrators.CalibrationMethod.MinMax, ranges)


def _read(folder: Path, tensor: Json) -> Any:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor["onnx_type"])
    return np.fromfile(folder / tensor["file"], dtype).reshape(tensor["shape"])
