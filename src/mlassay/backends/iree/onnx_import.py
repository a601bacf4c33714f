"""Turning an ONNX model into MLIR with IREE's importer."""

import re
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from mlassay.backends.job import Job
from mlassay.errors import UnfitError
from mlassay.process.running import Command
from mlassay.records import FailureKind

_IMPORTER = "iree.compiler.tools.import_onnx"
_PRELOAD = ("onnx", f"{_IMPORTER}.importer_externalization_overrides")
_IMPORTED_FILE = "model.mlir"
# IREE lowers the operators of this opset and later ones, and upgrades older models on request.
_OLDEST_OPSET = 17
UPGRADE = f"--opset-version={_OLDEST_OPSET}"


def import_onnx(job: Job, model: Path, bin_dir: Path | None = None) -> Path:
    """Import the case's model. Weights that lie in a file of their own stay there, as parameters.

    The importer then never holds them, and has no need for its temporary files beside the model.
    """
    model, options = importer_input(job, model)
    # An unpacked wheel brings its own importer, which is then part of what is under test.
    wheels = sorted(bin_dir.glob("iree_base_compiler-*.dist-info")) if bin_dir else []
    environment = {"PYTHONPATH": str(bin_dir)} if wheels else {}

    def command(output: Path, *flags: str) -> Command:
        arguments = [str(model), *flags, *options, "-o", str(output)]
        return Command.python_module(_IMPORTER, arguments, _PRELOAD, environment=environment)

    def build(folder: Path) -> None:
        output = folder / _IMPORTED_FILE
        done = job.run_tool("iree-import-onnx", command(output, UPGRADE), shown)
        if done.exit_code and "version_converter" in done.stderr:
            # The upgrade is our request, so its failure says nothing of the compiler.
            done = job.run_tool("iree-import-onnx", command(output), command(Path("/dev/null")))
        if done.exit_code:
            raised = re.findall(r"^[\w.]*?(\w+(?:Error|Exception)\b.*)", done.stderr, re.MULTILINE)
            cause = f"iree-import-onnx: {raised[-1] if raised else 'failed'}"
            if "unrecognized arguments" in done.stderr:
                cause = "this iree-import-onnx is too old for the options that the case needs"
                raise job.fail(FailureKind.CASE, cause, done.stderr)
            if re.search(r"\b(Import|ModuleNotFound|Decode)Error", cause):
                raise job.fail(FailureKind.CASE, cause, done.stderr)
            raise job.fail(FailureKind.DIAGNOSTIC, cause, done.stderr)

    shown = command(Path("/dev/null"), UPGRADE)
    key = [_IMPORTER, _importer_versions(), _OLDEST_OPSET, job.cache.file_digest(model), *options]
    key += [job.cache.file_digest(wheel / "RECORD") for wheel in wheels]
    return job.compile_once(key, build, shown).folder / _IMPORTED_FILE


def importer_input(job: Job, model: Path) -> tuple[Path, list[str]]:
    """Return the graph that the importer reads, and the options that it needs for it."""
    assembled = job.onnx_model()
    if not assembled.weights:
        return assembled.bare_graph or model, []
    return assembled.bare_graph or model, [
        "--externalize-params",
        "--no-save-params",
        f"--params-scope={assembled.weights.scope}",
        f"--externalize-inputs-threshold={assembled.input_count}",
        f"--num-elements-threshold={sys.maxsize}",
    ]


@cache
def _importer_versions() -> list[str]:
    try:
        return [version("iree-base-compiler"), version("onnx")]
    except PackageNotFoundError as error:
        raise UnfitError(f"ONNX cases need the Python package {error.name}") from error
