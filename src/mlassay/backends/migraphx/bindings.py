"""In the worker: `import migraphx`, or else the same calls made over its C library."""

import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from mlassay.backends.rocm import Hip, find_gpu, load_library
from mlassay.backends.workers.serving import Json, Log, MachineError

_LIBRARY = re.compile(r"/\S*/libmigraphx[^/\s]*")
_SONAME_VERSION = re.compile(r"libmigraphx\.so\.(\d+)(\d{3})(\d{3})")
_DRIVER_PLACES = ("bin/migraphx-driver", "usr/bin/migraphx-driver", "bin/driver")

_SONAMES = ("libmigraphx_c.so", "libmigraphx_c.so.3")
_TYPES = (
    *("bool", "half", "float", "double", "uint8", "int8", "uint16", "int16", "int32", "int64"),
    *("uint32", "uint64", "fp8e4m3fnuz", "fp8e4m3fn", "fp8e5m2", "bf16", "fp8e5m2fnuz"),
)


def load_binding(request: Json) -> Any:
    """Return the module, or the C binding, which offers the same calls."""
    problems = []
    if request["binding"] != "c":
        try:
            return _import_module(request["libraries"], request["pinned"])
        except ImportError as error:
            problems.append(f"the Python module: {error}")
    if request["binding"] != "python":
        try:
            return CBinding(request["libraries"])
        except MachineError as error:
            problems.append(f"the C library: {error}")
    raise MachineError("; ".join(problems))


def describe(request: Json, _log: Log) -> Json:
    try:
        migraphx = load_binding(request)
    except MachineError as error:
        return {"absent": str(error)}
    gpu = find_gpu(request["libraries"]) if request["target"] == "gpu" else {}
    if "absent" not in gpu:
        migraphx.get_target(request["target"])  # Loads the target's own library.
    loaded = sorted(set(map(Path, _LIBRARY.findall(Path("/proc/self/maps").read_text()))))
    # The C library has no call for its version.
    version = None
    if soname := _SONAME_VERSION.search(" ".join(map(str, loaded))):
        version = ".".join(str(int(part)) for part in soname.groups())
    drivers = [str(Path(request["root"], place)) for place in _DRIVER_PLACES]
    return {
        "binding": "libmigraphx_c" if isinstance(migraphx, CBinding) else "import migraphx",
        "version": version,
        "libraries": [(path.name, path.stat().st_size, path.stat().st_mtime) for path in loaded],
        "driver": next(filter(None, map(shutil.which, [*drivers, "migraphx-driver"])), None),
        "gpu": gpu,
    }


def _import_module(folders: list[str], pinned: bool) -> Any:
    # ROCm keeps the module among its libraries. A build under test must not give way to another.
    spec = PathFinder.find_spec("migraphx", folders)
    if pinned and not (spec and spec.origin):  # Debian has a mere folder of this name.
        raise ImportError("this install has none for this Python")
    sys.path[:] = [*folders, *sys.path] if pinned else [*sys.path, *folders]
    import migraphx

    # PyPI has an empty package of this name.
    if not hasattr(migraphx, "parse_onnx"):
        raise ImportError(f"what is found as migraphx is not it: {migraphx}")
    return migraphx


class _Library:
    def __init__(self, folders: Sequence[str]) -> None:
        self._library = load_library(folders, _SONAMES)

    def call(self, name: str, *arguments: object) -> None:
        encoded = [os.fsencode(item) if isinstance(item, str) else item for item in arguments]
        if status := getattr(self._library, f"migraphx_{name}")(*encoded):
            # The library has printed the reason.
            raise RuntimeError(f"migraphx_{name} returned the status {status}")

    def handle(self, name: str, *arguments: object) -> c_void_p:
        self.call(name, byref(result := c_void_p()), *arguments)
        return result

    def number(self, name: str, *arguments: object, kind: Any = c_size_t) -> int:
        self.call(name, byref(result := kind()), *arguments)
        return int(result.value)

    def numbers(self, name: str, shape: c_void_p) -> list[int]:
        self.call(name, byref(first := POINTER(c_size_t)()), byref(count := c_size_t()), shape)
        return [first[index] for index in range(count.value)]

    @cached_property
    def type_names(self) -> tuple[str, ...]:
        """Release 2.14 put a type before `bool`, so that the code 2 went from `half` to `bool`."""
        is_half = self.number("shape_bytes", self.handle("shape_create_scalar", 2)) == 2
        return ("tuple", *_TYPES) if is_half else ("tuple", "fp4x2", *_TYPES)


class CShape:
    def __init__(self, library: _Library, handle: c_void_p) -> None:
        self._library, self.handle = library, handle

    def lens(self) -> list[int]:
        return self._library.numbers("shape_lengths", self.handle)

    def strides(self) -> list[int]:
        return self._library.numbers("shape_strides", self.handle)

    def bytes(self) -> int:
        return self._library.number("shape_bytes", self.handle)

    def type_string(self) -> str:
        code = self._library.number("shape_type", self.handle, kind=c_int)
        return f"{dict(enumerate(self._library.type_names)).get(code, code)}_type"


class _Results:
    """Those of one run. They are freed once none is in use, since a benchmark makes thousands."""

    def __init__(self, library: _Library, handle: c_void_p) -> None:
        weakref.finalize(self, library.call, "arguments_destroy", handle).atexit = False


class CArgument:
    def __init__(self, library: _Library, handle: c_void_p, owner: _Results | None = None) -> None:
        self._library, self.handle, self._owner = library, handle, owner

    def get_shape(self) -> CShape:
        return CShape(self._library, self._library.handle("argument_shape", self.handle))

    def data_ptr(self) -> int:
        return self._library.handle("argument_buffer", self.handle).value or 0


class CProgram:
    def __init__(self, library: _Library, handle: c_void_p) -> None:
        self._library, self.handle = library, handle

    def get_parameter_shapes(self) -> dict[str, CShape]:
        library = self._library
        shapes = library.handle("program_get_parameter_shapes", self.handle)
        if not (count := library.number("program_parameter_shapes_size", shapes)):
            return {}
        library.call("program_parameter_shapes_names", names := (c_char_p * count)(), shapes)
        return {
            name.decode(): CShape(
                library, library.handle("program_parameter_shapes_get", shapes, name)
            )
            for name in filter(None, names)
        }

    def compile(
        self, t: c_void_p, offload_copy: bool, fast_math: bool, exhaustive_tune: bool
    ) -> None:
        library = self._library
        options = library.handle("compile_options_create")
        library.call("compile_options_set_offload_copy", options, c_bool(offload_copy))
        library.call("compile_options_set_fast_math", options, c_bool(fast_math))
        library.call("compile_options_set_exhaustive_tune_flag", options, c_bool(exhaustive_tune))
        library.call("program_compile", self.handle, t, options)

    def run(self, params: Mapping[str, CArgument]) -> list[CArgument]:
        library = self._library
        given = _parameters(library, params)
        results = library.handle("program_run", self.handle, given)
        owner = _Results(library, results)
        library.call("program_parameters_destroy", given)
        return [
            CArgument(library, library.handle("arguments_get", results, c_size_t(index)), owner)
            for index in range(library.number("arguments_size", results))
        ]

    def __repr__(self) -> str:
        """The C library can only print a program, and only to the standard output."""
        with tempfile.TemporaryFile() as text:
            stdout = os.dup(1)
            os.dup2(text.fileno(), 1)
            try:
                self._library.call("program_print", self.handle)
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
            text.seek(0)
            return text.read().decode(errors="replace")


class CBinding:
    """The calls of `import migraphx` that the worker uses, made over `libmigraphx_c`.

    Names and arguments are the module's. Few handles are freed: a worker does one thing and ends.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._library, self._folders = _Library(folders), folders

    def get_target(self, name: str) -> c_void_p:
        return self._library.handle("target_create", name)

    def parse_onnx(self, filename: str, map_input_dims: Mapping[str, Sequence[int]]) -> CProgram:
        options = self._library.handle("onnx_options_create")
        for name, dims in map_input_dims.items():
            sizes = (c_size_t * len(dims))(*dims), c_size_t(len(dims))
            self._library.call("onnx_options_set_input_parameter_shape", options, name, *sizes)
        return CProgram(self._library, self._library.handle("parse_onnx", filename, options))

    def quantize_int8(
        self,
        prog: CProgram,
        t: c_void_p,
        calibration: Sequence[Mapping[str, CArgument]],
        ins_names: Collection[str],
    ) -> None:
        library = self._library
        options = library.handle("quantize_int8_options_create")
        for name in ins_names:
            library.call("quantize_int8_options_add_op_name", options, name)
        self._quantize("quantize_int8", prog, t, options, calibration)

    def quantize_fp8(
        self, prog: CProgram, t: c_void_p, calibration: Sequence[Mapping[str, CArgument]]
    ) -> None:
        options = self._library.handle("quantize_fp8_options_create")
        self._quantize("quantize_fp8", prog, t, options, calibration)

    def quantize_fp16(self, prog: CProgram, ins_names: Sequence[str]) -> None:
        self._library.call("quantize_fp16_with_op_names", prog.handle, self._names(ins_names))

    def quantize_bf16(self, prog: CProgram, ins_names: Sequence[str]) -> None:
        self._library.call("quantize_bf16_with_op_names", prog.handle, self._names(ins_names))

    def save(self, p: CProgram, filename: str) -> None:
        self._library.call("save", p.handle, filename, self._library.handle("file_options_create"))

    def load(self, filename: str) -> CProgram:
        options = self._library.handle("file_options_create")
        return CProgram(self._library, self._library.handle("load", filename, options))

    def argument_from_pointer(self, shape: CShape, address: int) -> CArgument:
        handle = self._library.handle("argument_create", shape.handle, c_void_p(address))
        return CArgument(self._library, handle)

    def allocate_gpu(self, s: CShape) -> CArgument:
        return self.argument_from_pointer(s, self._hip.allocate(s.bytes()))

    def to_gpu(self, arg: CArgument) -> CArgument:
        return self._copied(arg, self.allocate_gpu(arg.get_shape()))

    def from_gpu(self, arg: CArgument) -> CArgument:
        on_host = self._library.handle("argument_create_empty", arg.get_shape().handle)
        return self._copied(arg, CArgument(self._library, on_host))

    def gpu_sync(self) -> None:
        self._hip.synchronize()

    @cached_property
    def _hip(self) -> Hip:
        return Hip(self._folders)

    def _copied(self, source: CArgument, target: CArgument) -> CArgument:
        self._hip.copy(target.data_ptr(), source.data_ptr(), source.get_shape().bytes())
        return target

    def _quantize(
        self,
        call: str,
        program: CProgram,
        target: c_void_p,
        options: c_void_p,
        calibration: Sequence[Mapping[str, CArgument]],
    ) -> None:
        for sample in calibration:
            data = _parameters(self._library, sample)
            self._library.call(f"{call}_options_add_calibration_data", options, data)
        self._library.call(call, program.handle, target, options)

    def _names(self, names: Sequence[str]) -> c_void_p:
        handle = self._library.handle("quantize_op_names_create")
        for name in names:
            self._library.call("quantize_op_names_add", handle, name)
        return handle


def _parameters(library: _Library, values: Mapping[str, CArgument]) -> c_void_p:
    handle = library.handle("program_parameters_create")
    for name, argument in values.items():
        library.call("program_parameters_add", handle, name, argument.handle)
    return handle
