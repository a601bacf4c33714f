"""Splat weights: one value for each parameter, in an archive that takes no room on disk."""

from pathlib import Path

from mlassay.backends.iree.tools import find_tool
from mlassay.cases.case_file import Parameter, ParameterManifest, splat_value
from mlassay.errors import UnfitError
from mlassay.numerics.element_types import DTYPES, describe, is_integer
from mlassay.process.running import Command, run_tool
from mlassay.storage.cache import Cache

_ARCHIVE = "splats.irpa"


def splat_archive(manifest: ParameterManifest, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        (folder / "flags.txt").write_text("".join(map(_flag, manifest.parameters)))
        tool = find_tool("iree-create-parameters", None)
        done = run_tool(
            Command([str(tool), "--flagfile=flags.txt", f"--output={_ARCHIVE}"], folder)
        )
        if done.exit_code:
            raise UnfitError(f"iree-create-parameters failed: {done.stderr.strip()}")

    return cache.entry("weights", ["splats", manifest.model_dump()], build).folder / _ARCHIVE


def _flag(parameter: Parameter) -> str:
    dtype = DTYPES[parameter.dtype]
    value = splat_value(parameter)
    text = f"{int(value)}" if is_integer(dtype) else f"{value:g}"
    return f"--splat={parameter.name}={describe(parameter.shape or (1,), dtype)}={text}\n"
