"""Writing a test as calls of IREE's own commands, on files in a reproducer's folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from mlassay.backends.faults import StageError
from mlassay.backends.interface import IR_FOLDER, OUTPUT_FOLDER, Reproducer
from mlassay.backends.iree.compile_flags import ResolvedFlags
from mlassay.backends.iree.compiler import UPGRADE, import_onnx, importer_input
from mlassay.backends.iree.runtime import (
    invocation_arguments,
    output_flag,
    result_name,
    weights_file,
)
from mlassay.backends.iree.tools import COMPILER
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Invocation, Weights
from mlassay.records import Stage

_NAMES_A_FILE = re.compile(r"(--flagfile=|--input=(?:[^=]*=)?[@+*])(/.*)", re.DOTALL)


def add_requirements(reproducer: Reproducer, compiler: Path) -> None:
    """Use the wheel's version, since its tools report the release candidate's."""
    site = [str(folder) for folder in compiler.parents[3:4]]
    for wheel in distributions(name="iree-base-compiler", path=site):
        reproducer.requirements += [
            f"iree-base-{part}=={wheel.version}" for part in ("compiler", "runtime")
        ]


def add_sources(job: Job, reproducer: Reproducer, bin_dir: Path | None) -> list[str]:
    """Return the MLIR files to compile. Importing is left to the script only if that fails."""
    case = job.case
    if case.modules:
        return [reproducer.add(job.files.locate(name), Path(name).name) for name in case.modules]
    model = job.files.locate(str(case.onnx))
    graph, options = importer_input(job, model)
    name = reproducer.add(graph, "model.onnx")
    try:
        return [reproducer.add(import_onnx(job, model, bin_dir), "model.mlir")]
    except StageError as error:
        upgrade = [UPGRADE] if UPGRADE in error.failure.command else []
        imported = f"{OUTPUT_FOLDER}/model.mlir"
        reproducer.requirements.append("onnx")
        reproducer.command(
            Stage.COMPILE, ["iree-import-onnx", name, *upgrade, *options, "-o", imported]
        )
        return [imported]


def add_objects(job: Job, reproducer: Reproducer, each_flags: Sequence[ResolvedFlags]) -> None:
    """Copy the object files that sources name to where the compiler will look for them."""
    for module, flags in zip(job.case.modules, each_flags, strict=False):
        for name, path in flags.objects_of(job.files.locate(module)):
            if not name.startswith("/") and ".." not in Path(name).parts:
                reproducer.add(path, name)


def add_compiles(
    reproducer: Reproducer, sources: Sequence[str], each_flags: Sequence[ResolvedFlags]
) -> Program:
    modules = [Path(OUTPUT_FOLDER, f"module_{index}.vmfb") for index in range(len(sources))]
    for source, module, resolved in zip(sources, modules, each_flags, strict=True):
        flags = resolved.flags
        for path in resolved.files:
            name = reproducer.add(path, f"flags/{path.name}", weights=".mlir" not in path.suffix)
            flags = [flag.replace(str(path), name) for flag in flags]
        dump = [f"--dump-compilation-phases-to={IR_FOLDER}"] if reproducer.dump_ir else []
        reproducer.command(
            Stage.COMPILE, [COMPILER, f"./{source}", *flags, *dump, "-o", str(module)]
        )
    return Program(tuple(modules), ())


def add_run(
    job: Job,
    reproducer: Reproducer,
    program: Program,
    invocation: Invocation,
    tool_and_flags: Sequence[str],
) -> None:
    def moved(weights: Weights) -> Weights:
        file = weights_file(job, weights)
        name = f"weights/{weights.scope or file.stem}{file.suffix}"
        return replace(weights, source=Path(reproducer.add(file, name, weights=True)))

    def with_copy(argument: str) -> str:
        if not (found := _NAMES_A_FILE.fullmatch(argument)):
            return argument
        file = Path(found[2])
        return found[1] + reproducer.add(file, f"inputs/{file.name}")

    local = replace(
        invocation,
        weights=tuple(map(moved, invocation.weights)),
        extra_modules=tuple(
            Path(reproducer.add(path, path.name)) for path in invocation.extra_modules
        ),
    )
    reproducer.results = [
        f"{OUTPUT_FOLDER}/{result_name(index, reference)}" if reference else None
        for index, reference in enumerate(invocation.references)
    ]
    outputs = map(output_flag, reproducer.results)
    arguments = map(with_copy, invocation_arguments(job, program, local))
    reproducer.command(Stage.RUN, [*tool_and_flags, *arguments, *outputs])
