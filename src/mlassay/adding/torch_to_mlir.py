"""From a traced PyTorch program to MLIR, through iree-turbine."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from iree.compiler.passmanager import PassManager
from iree.turbine import aot


def with_iree_operators(
    program: Any, rewrites: Mapping[Any, Callable[..., Any]] | None = None
) -> Any:
    """Decompose the operators that IREE does not lower, and those that `rewrites` names."""
    table = aot.current_aot_decompositions()
    table[torch.ops.aten.concat.default] = torch.cat  # IREE has no lowering for this alias.
    table.update(rewrites or {})
    return program.run_decompositions(table)


def mlir_text(exported: Any) -> bytes:
    """Not bytecode, which older releases of IREE refuse."""
    module = exported.mlir_module
    # Locations hold the exporting machine's paths. Repeated constants are most of the size.
    PassManager.parse("builtin.module(strip-debuginfo, cse)", module.context).run(module)
    return f"{str(module).rstrip()}\n".encode()
