"""A failure as `migraphx-driver` commands, which is how MIGraphX's developers pass one round.

The driver makes up its inputs and its calibration data, so its commands may not fail. Whoever
writes the reproducer tries them, and keeps them only if they do.
"""

import shlex
from collections.abc import Sequence

from mlassay.backends.interface import OUTPUT_FOLDER, Reproducer
from mlassay.backends.migraphx.config import MigraphxOptions
from mlassay.backends.migraphx.worker import PROGRAM_FILE
from mlassay.backends.workers.serving import Json
from mlassay.records import Stage

DRIVER = "migraphx-driver"
_PRECISION_FLAGS = {"f16": "--fp16", "bf16": "--bf16", "int8": "--int8", "fp8": "--fp8"}
_VERIFY_LOG = f"{OUTPUT_FOLDER}/verify.txt"


def add_driver_commands(
    script: Reproducer, options: MigraphxOptions, request: Json, fills: Sequence[str]
) -> None:
    """`request` is the one to compile, and `fills` gives valid values to integer inputs."""
    target = [f"--{options.target}", *fills]
    if options.offload_copy:
        target.append("--enable-offload-copy")
    flags = ["model.onnx", *target]
    for name, dims in request["input_dims"].items():
        flags += ["--input-dim", f"@{name}", *map(str, dims or [1])]
    is_quantized, floats = bool(request["samples"]), request["float_precision"]
    if is_quantized:
        flags.append(_PRECISION_FLAGS[request["quantized_to"]])
    if floats:
        flags.append(_PRECISION_FLAGS[floats])
    if not options.fast_math:
        flags.append("--disable-fast-math")
    if options.exhaustive_tune:
        flags.append("--exhaustive-tune")

    if script.failed_stage is not Stage.COMPARE:
        program = f"{OUTPUT_FOLDER}/{PROGRAM_FILE}"
        script.command(Stage.COMPILE, [DRIVER, "compile", *flags, "--binary", "-o", program])
        if script.failed_stage is Stage.RUN:
            script.command(Stage.RUN, [DRIVER, "run", program, "--migraphx", *target])
    # `verify` holds the target against `ref` in floats, and does not calibrate.
    elif not is_quantized and (floats or options.target != "ref"):
        script.tools.add(DRIVER)
        verify = shlex.join([DRIVER, "verify", *flags])
        script.commands.append((Stage.RUN, f"{verify} >{_VERIFY_LOG}"))
        check = f"! grep -A 8 FAILED {_VERIFY_LOG}  # verify exits 0 either way."
        script.commands.append((Stage.COMPARE, check))
