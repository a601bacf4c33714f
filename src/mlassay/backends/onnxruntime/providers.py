"""What is handed to the execution providers, and what is demanded of them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlassay.backends.faults import stage_error
from mlassay.backends.job import Job
from mlassay.backends.onnxruntime.config import (
    CPU_PROVIDER,
    MIGRAPHX_PROVIDER,
    TABLE_OPTION,
    OnnxRuntimeOptions,
    Setting,
)
from mlassay.backends.workers.serving import Json
from mlassay.config.reading import did_you_mean
from mlassay.errors import NoDeviceError, UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.records import FailureKind, Stage

PROVIDER_PYTHON = bundle_root() / "build/onnxruntime-migraphx/bin/python"
IGNORED_TABLE = (
    "In onnxruntime-migraphx 1.27 the calibration table has no effect on the scales; "
    "'int8' in the config hands the provider a model that is quantized already."
)
_OVERRIDE = re.compile(r"ORT_MIGRAPHX_((FP16|BF16|FP8|INT8)_\w+|\w*CACHE_PATH|\w+_COMPILED?_\w+)")
_DEVICE_OPTION = "device_id"
_NODES_WARNED_OF = 8
# Without this, uint8 by int8 products saturate on an x86 CPU that lacks VNNI, and a test's verdict
# would depend on which runner it got. On other CPUs it changes nothing.
_DEFAULT_ENTRIES: dict[str, Setting] = {"session.x64quantprecision": True}


def session_settings(options: OnnxRuntimeOptions, table: Path | None) -> Json:
    """Return what a worker makes a session from."""
    providers = {name: _texts(options.provider_options.get(name, {})) for name in options.providers}
    if table:
        providers[MIGRAPHX_PROVIDER][TABLE_OPTION] = str(table)
    if _DEVICE_OPTION in options.migraphx:
        providers[MIGRAPHX_PROVIDER][_DEVICE_OPTION] = str(device_index(options))
    return {
        "providers": providers,
        "graph_optimization": options.graph_optimization,
        "threads": options.threads,
        "session_entries": _texts(_DEFAULT_ENTRIES | options.session_entries),
    }


def gpu_to_lease(options: OnnxRuntimeOptions) -> str | None:
    if MIGRAPHX_PROVIDER not in options.providers:
        return None
    if _DEVICE_OPTION in options.migraphx:
        return f"hip://{int(options.migraphx[_DEVICE_OPTION])}"
    return "hip"


def device_index(options: OnnxRuntimeOptions) -> int:
    """Return the leased die's number for the worker. Behind a launcher it sees that die alone."""
    return 0 if options.launcher else int(options.migraphx.get(_DEVICE_OPTION, 0))


def with_provider_python(options: OnnxRuntimeOptions) -> OnnxRuntimeOptions:
    """Use the environment of `make onnxruntime-migraphx`, unless the config says where to run."""
    wanted = MIGRAPHX_PROVIDER in options.providers and not (options.python or options.launcher)
    if wanted and PROVIDER_PYTHON.exists():
        return options.model_copy(update={"python": str(PROVIDER_PYTHON)})
    return options


def without_lowering(options: OnnxRuntimeOptions, *precisions: str) -> OnnxRuntimeOptions:
    """Drop the MIGraphX provider's options for these precisions, as it spells them."""
    dropped = tuple(f"migraphx_{precision}_" for precision in precisions)
    kept = {key: value for key, value in options.migraphx.items() if not key.startswith(dropped)}
    by_provider = options.provider_options | {MIGRAPHX_PROVIDER: kept}
    return options.model_copy(update={"provider_options": by_provider})


@contextmanager
def blaming_own_quantizer(options: OnnxRuntimeOptions) -> Iterator[None]:
    """For the probe's wrong result on a device that got it right without quantizing."""
    try:
        yield
    except NoDeviceError as error:
        if not options.provider_quantizes:
            raise
        raise UnfitError(
            "the provider's own quantizer gets a trivial model wrong, though the device gets it "
            f"right without. {IGNORED_TABLE}\n{error}"
        ) from error


def refuse_absent_providers(options: OnnxRuntimeOptions, found: Json) -> None:
    """ONNX Runtime would only warn, and run on the CPU."""
    for name in options.providers:
        if name in found["providers"]:
            continue
        hint = did_you_mean(name, found["providers"], cutoff=0.93)
        if name == MIGRAPHX_PROVIDER:
            hint = ". Run 'make onnxruntime-migraphx'; that package needs ROCm 7 and an AMD GPU"
        raise UnfitError(
            f"the provider {name} is missing: ONNX Runtime {found['version']} "
            f"has only {', '.join(found['providers'])}{hint}"
        )


def refuse_overrides(options: OnnxRuntimeOptions, environment: Mapping[str, str]) -> None:
    """The MIGraphX provider lets these variables win over the options that we give it."""
    given = {**os.environ, **environment} if MIGRAPHX_PROVIDER in options.providers else {}
    if names := sorted(name for name in given if given[name] and _OVERRIDE.fullmatch(name)):
        raise UnfitError(
            f"unset {', '.join(names)}: precision is set in 'provider_options', "
            "and compiled models are kept in mlassay's cache"
        )


def check_placement(job: Job, options: OnnxRuntimeOptions, nodes: Json) -> None:
    """Fail on nodes that fell back to the CPU, or where the config allows them, list them."""
    if options.providers[0] == CPU_PROVIDER or not (fallen := nodes.get(CPU_PROVIDER)):
        return
    refused = []
    if options.allow_cpu_fallback is not True:
        allowed = options.allow_cpu_fallback or ()
        refused = [node for node in fallen if node[0] not in allowed]
    if refused:
        operators = ", ".join(sorted({operator for operator, _ in refused}))
        raise stage_error(
            Stage.COMPILE,
            FailureKind.DIAGNOSTIC,
            f"nodes fall back to the CPU: {operators}",
            "\n".join([*map(_node, refused), "'allow_cpu_fallback' in the config permits this."]),
            job.last_command,
        )
    listed = ", ".join(map(_node, fallen[:_NODES_WARNED_OF]))
    if rest := sorted({operator for operator, _ in fallen[_NODES_WARNED_OF:]}):
        listed += f", and more of {', '.join(rest)}"
    total = sum(map(len, nodes.values()))
    job.warnings.append(f"{len(fallen)} of {total} nodes run on the CPU: {listed}")


def _node(node: list[str]) -> str:
    operator, name = node
    return f"{operator} '{name}'" if name else operator


def _texts(settings: Mapping[str, Setting]) -> dict[str, str]:
    return {
        key: str(int(value) if isinstance(value, bool) else value)
        for key, value in settings.items()
    }
