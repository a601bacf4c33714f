"""A layer as a case. Collecting it makes nothing: its files appear in the cache when it runs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlassay.cases.case import Argument, Case, FileFinder, Flag, Invocation
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.layers.folding import Folding, fold
from mlassay.cases.layers.layer_list import LAYERS_FILE, LayerList
from mlassay.cases.layers.mlir_form import mlir_text
from mlassay.cases.layers.operations import Attention, Operation
from mlassay.cases.suite import Suite
from mlassay.config.reading import line_of, read_document, scan
from mlassay.errors import BadFileError
from mlassay.numerics.compare import Reference
from mlassay.records import LayerFacts
from mlassay.references.tolerances import with_small_values_bounded
from mlassay.storage.cache import Cache, code_digest
from mlassay.storage.files import read_text

MOST_ELEMENTS = 2**29
"""Of any one tensor. The harness holds the inputs, the result and its reference in memory."""
_ERRORS_SAMPLED = 100_000
"""A small result gets more runs, so that its largest error is no matter of chance."""


def read_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    if LAYERS_FILE not in files:
        return []
    file = folder / LAYERS_FILE
    try:
        document = read_document(file, LayerList)
        counts = layer_counts(document, file)
    except BadFileError as error:
        return [Case(suite, folder, file, problem=str(error))]
    cases: list[Case] = []
    for layer, count in counts.items():
        name = layer.name
        case = LayerCase(
            suite,
            folder,
            file,
            name,
            (f"{name}.mlir",),
            f"{name}.onnx",
            precision=layer.result_type,
            skip=_why_too_large(layer),
            operation=layer,
            model=document.model,
            count=count,
        )
        cases.append(case)
    skips = {row.name: row.skip for row in document.layers if row.name}
    return cases + [Case(suite, folder, file, name, skip=why) for name, why in skips.items()]


def layer_counts(document: LayerList, file: Path) -> Counter[Operation]:
    """Return each distinct layer, with how often the rows say that it occurs."""
    counts: Counter[Operation] = Counter()
    for index, row in enumerate(document.layers):
        try:
            for layer in [] if row.skip else row.operations():
                counts[layer] += row.count
        except ValueError as error:
            text = read_text(file)
            rows = scan(text).child("layers")
            assert rows is not None
            line = line_of(text, rows.children[index].start)
            raise BadFileError(f"{file}:{line}: layers[{index}]: {error}") from error
    return counts


@dataclass(frozen=True, kw_only=True)
class LayerCase(Case):
    operation: Operation
    model: str = ""
    count: int = 1

    @property
    def layer(self) -> LayerFacts:
        layer = self.operation
        return LayerFacts(
            kind=layer.op,
            dtype=layer.dtype,
            sizes=layer.sizes,
            flops=layer.flops,
            family=layer.family,
            size=layer.size,
            model=self.model,
            count=self.count,
        )

    @property
    def element_types(self) -> set[str]:
        return {operand.dtype for operand in (*self.operation.operands, self.operation.result)}

    def has_tolerances(self, precision: str) -> bool:
        """A row states its own type, so it suits no config that lowers it to another."""
        return precision == self.operation.dtype

    def made_file(self, name: str, cache: Cache) -> Path | None:
        layer = self.operation

        def build(folder: Path) -> None:
            if name == self.onnx:
                from mlassay.cases.layers.onnx_form import onnx_model

                (folder / name).write_bytes(onnx_model(layer).SerializeToString())
            else:
                (folder / name).write_text(mlir_text(layer))

        if name != self.onnx and name not in self.modules:
            return None
        return cache.entry("layers", [name, _code_digest()], build).folder / name

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        folding = fold(self.operation)
        names = [operand.name for operand in self.operation.operands]
        unused = "the case has its own inputs; the config's are not used"
        return Invocation(
            function="main" if self.modules else None,
            arguments=tuple(map(Argument, names, folding.large_inputs())),
            references=(folding.large_check(_small_check(folding, files)),),
            warnings=(unused,) if config_flags else (),
        )


def _small_check(folding: Folding, files: FileFinder) -> Reference:
    """Return the proven check of the small layer, which the cache keeps as an ordinary case."""
    small = folding.small

    def build(folder: Path) -> None:
        from mlassay.cases.builder import CaseBuilder
        from mlassay.cases.layers.onnx_form import onnx_model
        from mlassay.references.evaluator import Evaluator
        from mlassay.references.onnx_checks import derive_checks

        files.report("making the reference")
        evaluator = Evaluator(Path(folding.large.name), onnx_model(small), folding.small_inputs())
        runs = max(4, min(32, _ERRORS_SAMPLED // math.prod(small.result.sizes)))
        program = {"model.mlir": mlir_text(small).encode()}
        precision = small.result_type
        case = CaseBuilder(program, modules=list(program), precision=precision)
        (check,) = derive_checks(evaluator, precision, most_runs=runs)[precision].values()
        case.set_outputs({precision: {check.name: with_small_values_bounded(check)}})
        case.write(folder)

    periods = {letter: int(places.max()) for letter, places in folding.sources.items()}
    key = [repr(small), periods, _code_digest()]
    folder = files.cache.entry("layers", key, build).folder
    (stored,) = read_case_folder(folder, Suite(folder))
    (check,) = stored.load_invocation(FileFinder(stored, files.cache)).references
    assert check is not None
    return check


def _why_too_large(layer: Operation) -> str | None:
    counts = [math.prod(operand.sizes) for operand in (*layer.operands, layer.result)]
    if isinstance(layer, Attention) and layer.mask == "causal":  # Its reference holds all scores.
        counts.append(math.prod(layer.result.sizes[:3]) * layer.keys)
    if max(counts) > MOST_ELEMENTS:
        return f"it needs a tensor of over {MOST_ELEMENTS:,} elements"
    return None


def _code_digest() -> str:
    return code_digest("cases/layers", "references", "numerics")
