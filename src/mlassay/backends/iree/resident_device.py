"""In the resident: running small IREE programs through the runtime's Python bindings.

Each call gets a VM context of its own. Only the device is shared, and IREE's debug allocator fills
each of its new buffers with a poison byte, so that no test sees what an earlier one left.
The device is also opened as users open it, with the driver's own allocator, for second calls.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import iree.runtime as ireert
import numpy as np
from iree._runtime import libs
from iree.runtime._binding import create_hal_driver

from mlassay.backends.iree.resident_messages import ELEMENT_TYPES, NO_POOLS, Buffer, Call

_POISON = 0xCD
_CHECKED_BYTES = 4096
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
    def __init__(self, uri: str, allocators: list[str] | None) -> None:
        self._driver = create_hal_driver(uri)  # A driver reads the flags when it is made.
        self._device = self._driver.create_device_by_uri(uri, allocators=allocators)
        self._instance = ireert.VmInstance()

    def bind(self, call: Call) -> Callable[[], Any] | None:
        """Load the program and its inputs. Return what calls it and waits, if the bindings can."""
        modules = [ireert.VmModule.copy_buffer(self._instance, data) for data in call.modules]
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
            inputs.push_ref(self._upload(buffer))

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
        return [
            Buffer(
                _NAMES[int(view.element_type)],
                tuple(view.shape),
                self._download(view.get_buffer(), view.byte_length),
            )
            for view in views
        ]

    def check_poison(self) -> None:
        """Some drivers serve a program from a pool, past the allocator that poisons."""
        for _ in range(2):  # The second allocation may be the first one again, overwritten.
            semaphore = self._device.create_semaphore(0)
            buffer = self._device.queue_alloca(_CHECKED_BYTES, [], [(semaphore, 1)])
            semaphore.wait(1)
            if set(self._download(buffer, _CHECKED_BYTES)) != {_POISON}:
                raise RuntimeError("its driver hands out memory that is not poisoned")
            zeros = self._upload(Buffer("i8", (_CHECKED_BYTES,), bytes(_CHECKED_BYTES)))
            self._copy(zeros.get_buffer(), buffer)
            self._device.queue_dealloca(buffer, [(semaphore, 1)], [(semaphore, 2)])
            semaphore.wait(2)
            del buffer, zeros

    def _upload(self, buffer: Buffer) -> Any:
        on_device = self._device.allocator.allocate_buffer_copy(
            ireert.MemoryType.DEVICE_LOCAL, ireert.BufferUsage.DEFAULT, self._device, buffer.data
        )
        return ireert.HalBufferView(on_device, buffer.shape, _CODES[buffer.element_type])

    def _download(self, buffer: Any, size: int) -> bytes:
        if size == 0:
            return b""
        on_host = self._device.allocator.allocate_buffer(
            ireert.MemoryType.HOST_LOCAL | ireert.MemoryType.DEVICE_VISIBLE,
            ireert.BufferUsage.TRANSFER | ireert.BufferUsage.MAPPING,
            buffer.byte_length(),
        )
        self._copy(buffer, on_host)
        return bytes(on_host.map().asarray([size], np.dtype(np.uint8)))

    def _copy(self, source: Any, target: Any) -> None:
        semaphore = self._device.create_semaphore(0)
        self._device.queue_copy(source, target, [], [(semaphore, 1)])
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
