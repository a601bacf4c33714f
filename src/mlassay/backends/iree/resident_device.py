"""In the resident: running small IREE programs through the runtime's Python bindings.

Each call gets a VM context of its own. Only the device is shared, and IREE's debug allocator fills
each of its new buffers with a poison byte, so that no test sees what an earlier one left.
The device is also opened as users open it, with the driver's own allocator, for second calls.
"""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import iree.runtime as ireert
import numpy as np
from iree._runtime import libs
from iree.runtime._binding import create_hal_driver

from mlassay.backends.iree.resident_messages import ELEMENT_TYPES, NO_POOLS, Buffer, Call

_POISON = 0xCD
_CHECKED_BYTES = 4096
_STAGING_BYTES = 16 << 20
# Without HOST_CACHED, CUDA and HIP give write-combined memory, which is very slow to read.
# The bindings of 3.11 can combine three flags only as integers.
_STAGING_MEMORY = (
    int(ireert.MemoryType.HOST_LOCAL)
    | int(ireert.MemoryType.HOST_CACHED)
    | int(ireert.MemoryType.DEVICE_VISIBLE)
)
_CODES = {name: int(ireert.HalElementType[member]) for name, member in ELEMENT_TYPES.items()}
_NAMES = {code: name for name, code in _CODES.items()}


def open_device(tool_folder: str, uri: str, *flags: str) -> Callable[[Call], list[Buffer] | None]:
    if not Path(libs.library_path).samefile(tool_folder):
        raise RuntimeError(f"the bindings in {libs.library_path} are not of the build under test")
    ireert.flags.parse_flags(*flags)
    usual = Device(uri, allocators=None)
    ireert.flags.parse_flags(*NO_POOLS.get(uri.partition(":")[0], []))
    poisoned = Device(uri, allocators=["debug"])
    poisoned.check_poison()
    return lambda call: (usual if call.twice else poisoned).run(call)


class Device:
    """An open device. Tensors go to and from it in pieces, through one buffer on the host."""

    def __init__(self, uri: str, allocators: list[str] | None) -> None:
        self._driver = create_hal_driver(uri)  # A driver reads the flags when it is made.
        self._device = self._driver.create_device_by_uri(uri, allocators=allocators)
        self._instance = ireert.VmInstance()
        usage = ireert.BufferUsage.TRANSFER | ireert.BufferUsage.MAPPING
        self._staging = self._device.allocator.allocate_buffer(
            _STAGING_MEMORY, usage, _STAGING_BYTES
        )
        self._staged = self._staging.map().asarray([_STAGING_BYTES], np.dtype(np.uint8))

    def bind(self, call: Call) -> Callable[[], Any] | None:
        """Load the program and its inputs. Return what calls it and waits, if the bindings can."""
        contents = [Path(file).read_bytes() for file in call.modules]
        modules = [ireert.VmModule.copy_buffer(self._instance, content) for content in contents]
        function = _find_function(modules[-1], call.function)
        # An asynchronous function takes fences, which the tool adds.
        if function is None or function.reflection.get("iree.abi.model") == "coarse-fences":
            return None
        hal = ireert.create_hal_module(self._instance, self._device)
        try:
            context = ireert.VmContext(self._instance, [hal, *modules])
        except RuntimeError as error:
            if "not registered" in str(error):  # The tool knows more modules than the HAL.
                return None
            raise
        inputs = ireert.VmVariantList(len(call.inputs))
        for buffer in call.inputs:
            inputs.push_ref(self._load(buffer))

        def invoke() -> Any:
            context.invoke(function, inputs, outputs := ireert.VmVariantList(1))
            return outputs

        return invoke

    def run(self, call: Call) -> list[Buffer] | None:
        """Return the function's results, or None if it takes `iree-run-module` to run it."""
        if (invoke := self.bind(call)) is None:
            return None
        if call.twice:  # Its results are freed at once, for the next call to reuse their memory.
            invoke()
        outputs = invoke()
        views = [_plain_view(outputs.get_variant(index)) for index in range(len(outputs))]
        if any(view is None for view in views):
            return None
        return [self._save(view, f"{call.folder}/result_{n}.raw") for n, view in enumerate(views)]

    def check_poison(self) -> None:
        """Some drivers serve a program from a pool, past the allocator that poisons."""
        for _ in range(2):  # The second allocation may be the first one again, overwritten.
            semaphore = self._device.create_semaphore(0)
            buffer = self._device.queue_alloca(_CHECKED_BYTES, [], [(semaphore, 1)])
            semaphore.wait(1)
            self._download(buffer, _CHECKED_BYTES, found := io.BytesIO())
            if set(found.getvalue()) != {_POISON}:
                raise RuntimeError("its driver hands out memory that is not poisoned")
            self._upload(io.BytesIO(bytes(_CHECKED_BYTES)), buffer)
            self._device.queue_dealloca(buffer, [(semaphore, 1)], [(semaphore, 2)])
            semaphore.wait(2)
            del buffer

    def _load(self, buffer: Buffer) -> Any:
        path = Path(buffer.file)
        on_device = self._device.allocator.allocate_buffer(
            ireert.MemoryType.DEVICE_LOCAL, ireert.BufferUsage.DEFAULT, path.stat().st_size
        )
        with path.open("rb") as file:
            self._upload(file, on_device)
        return ireert.HalBufferView(on_device, buffer.shape, _CODES[buffer.element_type])

    def _save(self, view: Any, path: str) -> Buffer:
        # Writing over the first call's result is quicker than making its pages anew.
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            self._download(view.get_buffer(), view.byte_length, file)
            file.truncate()
        return Buffer(_NAMES[int(view.element_type)], tuple(view.shape), path)

    def _upload(self, file: io.BufferedIOBase, buffer: Any) -> None:
        start = 0
        while length := file.readinto(self._staged):
            self._copy(self._staging, 0, buffer, start, length)
            start += length

    def _download(self, buffer: Any, size: int, file: BinaryIO) -> None:
        for start in range(0, size, _STAGING_BYTES):
            length = min(size - start, _STAGING_BYTES)
            self._copy(buffer, start, self._staging, 0, length)
            file.write(self._staged[:length])

    def _copy(self, source: Any, start: int, target: Any, target_start: int, length: int) -> None:
        commands = ireert.HalCommandBuffer(self._device)
        commands.copy(source, target, start, target_start, length, end=True)
        semaphore = self._device.create_semaphore(0)
        self._device.queue_execute(commands, [], [(semaphore, 1)])
        semaphore.wait(1)


def _find_function(module: Any, name: str | None) -> Any:
    """Without a name, the tool takes the only function that the compiler did not add."""
    if name is None:
        own = [x for x in module.function_names if not x.startswith("__") and "$" not in x]
        if len(own) != 1:
            return None
        (name,) = own
    return module.lookup_function(name)


def _plain_view(result: Any) -> Any:
    """Return the result as a buffer view, if it is a tensor of a type that can be sent."""
    if not (isinstance(result, ireert.VmRef) and result.isinstance(ireert.HalBufferView)):
        return None
    view = result.deref(ireert.HalBufferView)
    return view if int(view.element_type) in _NAMES else None
