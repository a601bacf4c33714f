"""Timing many small programs in one process, through the runtime's Python bindings.

Usage: python -m THIS LISTED.json SECONDS OUT.json URI [DRIVER_FLAG...]

`iree-benchmark-module` takes one program, and opens the device for it, which takes far longer than
timing a layer does.
"""

import json
import sys
from pathlib import Path

import iree.runtime as ireert

from mlassay.backends.iree.resident_device import Device
from mlassay.backends.iree.resident_messages import Buffer, Call
from mlassay.backends.workers.serving import WARM_UP_SHARE, Json, clocked


def _latencies_ms(device: Device, listed: Json, seconds: float) -> list[float]:
    inputs = [Buffer(*fields) for fields in listed["inputs"]]
    if (call := device.bind(Call(**listed)._replace(inputs=inputs))) is None:
        return []
    call()
    clocked(call, WARM_UP_SHARE * seconds)
    return clocked(call, seconds)


def main() -> None:
    listed, seconds, out, uri, *flags = sys.argv[1:]
    ireert.flags.parse_flags(*flags)
    device, calls = Device(uri, allocators=None), json.loads(Path(listed).read_bytes())
    Path(out).write_text(json.dumps([_latencies_ms(device, one, float(seconds)) for one in calls]))


if __name__ == "__main__":
    main()
