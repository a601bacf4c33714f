"""What is handed to the execution providers, and what is demanded of them."""

import os
import re
from collections.abc import Mapping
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
from mlassay.documents.reading import did_you_mean
from mlassay.records import FailureKind, Stage
from mlassay.system.errors import UnfitError

_OVERRIDE = re.compile(r"ORT_MIGRAPHX_((FP16|BF16|FP8|INT8)_\w+|\w*CACHE_PATH|\w+_COMPILED?_\w+)")
_NODES_WARNED_OF = 8
# Without this, uint8 by int8 products saturate on an x86 CPU that lacks VNNI, and a test's verdict
# would depend on which runner it got. On other CPUs it changes nothing.
_DEFAULT_ENTRIES: dict[str, Setting] = {"session.x64quantprecision": True}


def session_settings(options: OnnxRuntimeOptions, table: Path | None) -> Json:
    """Return what a worker makes a session from."""
    providers = {name: _texts(options.provider_options.get(name, {})) for name in options.providers}
    if table:
        providers[MIGRAPHX_PROVIDER][TABLE_OPTION] = str(table)
    return {
        "providers": providers,
        "graph_optimization": options.graph_optimization,
        "threads": options.threads,
        "session_entries": _texts(_DEFAULT_ENTRIES | options.session_entries),
    }


def refuse_absent_providers(options: OnnxRuntimeOptions, found: Json) -> None:
    """ONNX Runtime would only warn, and run on the CPU."""
    for name in (name for name in options.providers if name not in found["providers"]):
        hint = did_you_mean(name, found["providers"], cutoff=0.93)
        if name == MIGRAPHX_PROVIDER:
            hint = ". It comes with the package onnxruntime-migraphx, and needs ROCm and an AMD GPU"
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
    allowed = options.allow_cpu_fallback
    refused = [node for node in fallen if allowed is not True and node[0] not in (allowed or ())]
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
    rest = sorted({operator for operator, _ in fallen[_NODES_WARNED_OF:]})
    job.warnings.append(
        f"{len(fallen)} of {sum(map(len, nodes.values()))} nodes run on the CPU: {listed}"
        + (f", and more of {', '.join(rest)}" if rest else "")
    )


def _node(node: list[str]) -> str:
    operator, name = node
    return f"{operator} '{name}'" if name else operator


def _texts(settings: Mapping[str, Setting]) -> dict[str, str]:
    return {
        key: str(int(value) if isinstance(value, bool) else value)
        for key, value in settings.items()
    }
