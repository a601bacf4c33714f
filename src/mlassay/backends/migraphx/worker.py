"""The process in which MIGraphX runs: parse, quantize, compile and save; or load and run."""

import ctypes
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mlassay.backends.migraphx.bindings import describe, load_binding
from mlassay.backends.workers.serving import (
    WARM_UP_SHARE,
    Json,
    Log,
    call_in_turn,
    clocked,
    make_calls,
    serve,
)

PROGRAM_FILE = "program.mxr"
LOADING = "load"
TYPE_NAMES = {
    "i1": "bool_type",
    "f16": "half_type",
    "bf16": "bf16_type",
    "f32": "float_type",
    "f64": "double_type",
    "f8E4M3FN": "fp8e4m3fn_type",
    "f8E4M3FNUZ": "fp8e4m3fnuz_type",
    "f8E5M2": "fp8e5m2_type",
    "f8E5M2FNUZ": "fp8e5m2fnuz_type",
    **{f"i{bits}": f"int{bits}_type" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}_type" for bits in (8, 16, 32, 64)},
}
_INSTRUCTION = re.compile(r"^\S+ = ([a-z][\w:]*).* -> (\w+_type)", re.MULTILINE)
_QUANTIZED_OPERATORS = ("quantizelinear", "quant_convolution", "quant_dot")
_CALIBRATING = "calibrate and quantize to {} (holds a compile of its own)"
_WIDE_FLOATS = ("float_type", "double_type")

# MIGraphX borrows the memory of its arguments.
_borrowed: list[object] = []


def build(migraphx: Any, request: Json, log: Log) -> tuple[Any, list[Json]]:
    """Return the compiled program, and for each precision a count of what was lowered."""
    target, counts = migraphx.get_target(request["target"]), []
    with log.phase("compile", "parse"):
        program = migraphx.parse_onnx(request["model"], map_input_dims=request["input_dims"])
    # Calibration must see the full precision, so 8 bits come first.
    if request["samples"]:
        name = _CALIBRATING.format(request["quantized_to"])
        with log.phase("quantize", name, on_gpu=_on_gpu(request)):
            counts.append(_quantize(migraphx, program, target, request))
    if precision := request["float_precision"]:
        with log.phase("quantize", f"convert to {precision}"):
            counts.append(_lower_floats(migraphx, program, precision, request["float_operators"]))
    with log.phase("compile", "compile", on_gpu=_on_gpu(request)):
        program.compile(
            target,
            offload_copy=request["offload_copy"],
            fast_math=request["fast_math"],
            exhaustive_tune=request["exhaustive_tune"],
        )
    return program, counts


def evaluate(migraphx: Any, program: Any, request: Json) -> list[Json]:
    """Run the program, and write its results as they lie in memory."""
    results = _bound_call(migraphx, program, request)()
    if _on_gpu(request) and not request["offload_copy"]:
        results = [migraphx.from_gpu(result) for result in results]
    folder = Path(request["folder"])
    return [_write(result, folder / f"result_{index}.bin") for index, result in enumerate(results)]


def _bound_call(migraphx: Any, program: Any, request: Json) -> Callable[[], Any]:
    """Put the inputs where the program reads them. Return a call that waits for its results."""
    shapes = program.get_parameter_shapes()
    arguments = _arguments(migraphx, shapes, request["inputs"], Path())
    stays_on_gpu = _on_gpu(request) and not request["offload_copy"]
    if stays_on_gpu:  # Such a program also takes the memory for its results as parameters.
        for name, shape in shapes.items():
            if name in arguments:
                arguments[name] = migraphx.to_gpu(arguments[name])
            else:
                arguments[name] = migraphx.allocate_gpu(shape)

    def call() -> Any:
        results = program.run(arguments)
        if stays_on_gpu:  # Otherwise the copy back to the host has waited.
            migraphx.gpu_sync()
        return results

    return call


class _Linked:
    """Saved programs that are called in turn, and that stand for one."""

    def __init__(self, migraphx: Any, request: Json) -> None:
        self._migraphx, self._calls = migraphx, request["calls"]
        self._programs = list(map(migraphx.load, request["parts"]))
        self._shapes = [program.get_parameter_shapes() for program in self._programs]
        self._read: list[Json] = []  # Kept, since a result may be a view of a borrowed argument.

    def get_parameter_shapes(self) -> Json:
        """Return those of the values that are read before a call has made them."""
        found: Json = {}
        for call in reversed(self._calls):
            for value in call["outputs"]:
                found.pop(value, None)
            for name, shape in self._shapes[call["part"]].items():
                found[call["inputs"][name]] = shape
        return found

    def run(self, arguments: Json) -> list[Any]:
        self._read.clear()
        parts = [partial(self._run_part, index) for index in range(len(self._programs))]
        return call_in_turn(self._calls, parts, arguments)

    def _run_part(self, index: int, given: Json) -> Any:
        self._read.append(given)
        shapes = self._shapes[index]
        return self._programs[index].run(
            {name: self._with_strides(given[name], shape) for name, shape in shapes.items()}
        )

    def _with_strides(self, value: Any, wanted: Any) -> Any:
        """MIGraphX refuses other strides than its own, even on an axis of length 1."""
        shape, lens = value.get_shape(), wanted.lens()
        if (shape.type_string(), shape.lens()) != (wanted.type_string(), lens):
            return value  # A wrong result, which MIGraphX will refuse.
        for length, stride, own in zip(lens, shape.strides(), wanted.strides(), strict=True):
            if length > 1 and stride != own:
                raise ValueError(f"a result with the strides {shape.strides()} cannot be passed on")
        return self._migraphx.argument_from_pointer(wanted, value.data_ptr())


def _load(migraphx: Any, request: Json) -> Any:
    return _Linked(migraphx, request) if "parts" in request else migraphx.load(request["program"])


def _compile(request: Json, log: Log) -> Json:
    migraphx = load_binding(request)
    program, counts = build(migraphx, request, log)
    with log.phase("compile", "save"):
        migraphx.save(program, str(Path(request["folder"], PROGRAM_FILE)))
    return {"counts": counts, "parameters": sorted(program.get_parameter_shapes())}


def _run(request: Json, log: Log) -> Json:
    """Run a saved program or, given a request to compile in its place, one that is never saved."""
    migraphx = load_binding(request)
    if "model" not in request:
        with log.phase("run", LOADING, on_gpu=_on_gpu(request)):
            program = _load(migraphx, request)
    else:
        program, _ = build(migraphx, request, log)

    def call(folder: Path) -> list[Json]:
        return evaluate(migraphx, program, request | {"folder": folder})

    return make_calls(request, log, call, on_gpu=_on_gpu(request))


def _measure(request: Json, log: Log) -> Json:
    migraphx, on_gpu = load_binding(request), _on_gpu(request)
    with log.phase("run", LOADING, on_gpu=on_gpu):
        call = _bound_call(migraphx, _load(migraphx, request), request)
    with log.phase("run", "warm up", on_gpu=on_gpu):
        clocked(call, WARM_UP_SHARE * request["seconds"])
    with log.phase("run", "measure", on_gpu=on_gpu):
        return {"latencies_ms": clocked(call, request["seconds"])}


def _on_gpu(request: Json) -> bool:
    return bool(request["target"] == "gpu")


def _quantize(migraphx: Any, program: Any, target: Any, request: Json) -> Json:
    listing, operators = Path(request["samples"]), request["int8_operators"]
    before = _instructions(program)
    shapes = program.get_parameter_shapes()
    samples = [
        _arguments(migraphx, shapes, sample, listing.parent)
        for sample in json.loads(listing.read_bytes())
    ]
    if request["quantized_to"] == "fp8":
        found = sum(kind in (*_WIDE_FLOATS, "half_type") for _, kind in before)
        migraphx.quantize_fp8(program, target, calibration=samples)
    else:
        found = sum(name in operators for name, _ in before)
        migraphx.quantize_int8(program, target, calibration=samples, ins_names=set(operators))
    lowered = sum(name in _QUANTIZED_OPERATORS for name, _ in _instructions(program))
    return {"precision": request["quantized_to"], "found": found, "lowered": lowered}


def _lower_floats(migraphx: Any, program: Any, precision: str, operators: list[str]) -> Json:
    wide = [name for name, kind in _instructions(program) if kind in _WIDE_FLOATS]
    found = sum("all" in operators or name in operators for name in wide)
    lower = migraphx.quantize_fp16 if precision == "f16" else migraphx.quantize_bf16
    lower(program, ins_names=operators)
    lowered = sum(kind == TYPE_NAMES[precision] for _, kind in _instructions(program))
    return {"precision": precision, "found": found, "lowered": lowered}


def _instructions(program: Any) -> list[tuple[str, str]]:
    """Return each operator with the type of its result. A conversion computes nothing."""
    return [found for found in _INSTRUCTION.findall(repr(program)) if found[0] != "convert"]


def _arguments(migraphx: Any, shapes: Json, tensors: list[Json], base: Path) -> Json:
    arguments = {}
    for tensor in tensors:
        if tensor["name"] not in shapes:
            continue
        shape, data = shapes[tensor["name"]], (base / tensor["file"]).read_bytes()
        # MIGraphX has no rank 0: a scalar has the shape [1].
        given = TYPE_NAMES.get(tensor["type"]), tensor["shape"] or [1], len(data)
        if given != (shape.type_string(), shape.lens(), shape.bytes()):
            raise RuntimeError(
                f"an input of {tensor['type']} {tensor['shape']} is parsed as "
                f"{shape.type_string()} {shape.lens()}"
            )
        _borrowed.append(memory := ctypes.create_string_buffer(data))
        arguments[tensor["name"]] = migraphx.argument_from_pointer(shape, ctypes.addressof(memory))
    return arguments


def _write(result: Any, path: Path) -> Json:
    shape = result.get_shape()
    if (kind := shape.type_string()) not in TYPE_NAMES.values():
        raise RuntimeError(f"a result has the type {kind}")
    size = shape.bytes()
    path.write_bytes((ctypes.c_char * size).from_address(result.data_ptr()) if size else b"")
    layout = {"type": kind, "lens": shape.lens(), "strides": shape.strides()}
    path.with_suffix(".json").write_text(json.dumps(layout))  # For a reproducer's own check.
    return {"file": str(path), **layout}


def main() -> None:
    serve({"describe": describe, "compile": _compile, "run": _run, "measure": _measure})


if __name__ == "__main__":
    main()
