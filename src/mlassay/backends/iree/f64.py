"""IREE computes f64 as f32 unless it is told not to. That must not happen unannounced."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mlassay.backends.iree.compile_flags import ResolvedFlags
from mlassay.cases.case import Case

_DEMOTION = "--iree-input-demote-f64-to-f32"
_F64_TENSOR = re.compile(rb"f64>(?<=[x<,]f64>)")


def keeping_f64(flags: ResolvedFlags, case: Case) -> ResolvedFlags:
    """Keep f64 for a case that declares it, unless the config has made its own choice."""
    if _is_chosen(flags) or "f64" not in {case.precision, *case.element_types}:
        return flags
    return replace(flags, flags=[*flags.flags, f"{_DEMOTION}=false"])


def demotion_warnings(sources: Iterable[Path], flags: ResolvedFlags) -> list[str]:
    """Name each source, if it is text, whose f64 tensors IREE demotes by default."""
    if _is_chosen(flags):
        return []
    return [
        f"IREE computes the f64 tensors of {source.name} in f32; {_DEMOTION}=false keeps them"
        for source in sources
        if source.suffix == ".mlir" and _F64_TENSOR.search(source.read_bytes())
    ]


def _is_chosen(flags: ResolvedFlags) -> bool:
    return any(flag.partition("=")[0] == _DEMOTION for flag in flags.flags)
