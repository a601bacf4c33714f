"""Turning an ONNX model into MLIR with IREE's importer."""

import re
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from mlassay.backends.job import Job
from mlassay.records import FailureKind
from mlassay.system.command import Command
from mlassay.system.errors import UnfitError

_IMPORTER = "iree.compiler.tools.import_onnx"
_PRELOAD = ("onnx", f"{_IMPORTER}.importer_externalization_overrides")
_IMPORTED_FILE = "model.mlir"
# IREE lowers the operators of this opset and later ones, and upgrades older models on request.
_OLDEST_OPSET = 17


def import_onnx(job: Job, model: Path) -> Path:
    def command(output: Path) -> Command:
        arguments = [str(model), f"--opset-version={_OLDEST_OPSET}", "-o", str(output)]
        return Command.python_module(_IMPORTER, arguments, _PRELOAD)

    def build(folder: Path) -> None:
        done = job.run_tool("iree-import-onnx", command(folder / _IMPORTED_FILE), shown)
        if done.exit_code:
            raised = re.findall(r"^[\w.]*?(\w+(?:Error|Exception)\b.*)", done.stderr, re.MULTILINE)
            cause = f"iree-import-onnx: {raised[-1] if raised else 'failed'}"
            if re.search(r"\b(Import|ModuleNotFound|Decode)Error", cause):
                raise job.fail(FailureKind.CASE, cause, done.stderr)
            raise job.fail(FailureKind.DIAGNOSTIC, cause, done.stderr)

    shown = command(Path("/dev/null"))
    key = [_IMPORTER, _importer_versions(), _OLDEST_OPSET, job.cache.file_digest(model)]
    return job.compile_once(key, build, shown).folder / _IMPORTED_FILE


@cache
def _importer_versions() -> list[str]:
    try:
        return [version("iree-base-compiler"), version("onnx")]
    except PackageNotFoundError as error:
        raise UnfitError(f"ONNX cases need the Python package {error.name}") from error
