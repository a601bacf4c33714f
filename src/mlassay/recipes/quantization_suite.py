"""Making `suites/quantization`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlassay.cases.builder import write_case
from mlassay.cases.case_file import CaseFile
from mlassay.cases.drafts import draft_files, evaluator_of, seeded_samples
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.cases.stored_outputs import files_of, store_checks
from mlassay.cases.values import load_input
from mlassay.numerics.element_types import is_integer
from mlassay.numerics.tolerance import Tolerance
from mlassay.recipes.float_networks import float_graphs
from mlassay.recipes.quantized_operators import operator_graphs
from mlassay.recipes.selection import select
from mlassay.recipes.small_graphs import SmallGraph
from mlassay.references.onnx_checks import derive_checks
from mlassay.storage.download import Report


def remake_cases(suite: Path, asked: Sequence[str], report: Report) -> None:
    graphs = {graph.name: graph for graph in (*operator_graphs(), *float_graphs())}
    for name in select(asked, graphs):
        report(f"making {suite / name}")
        _remake(graphs[name], suite / name, report)


def _remake(graph: SmallGraph, folder: Path, report: Report) -> None:
    model = graph.model()
    content = model.SerializeToString()
    document = CaseFile(
        file_format="mlassay_case_v1",
        description=graph.description,
        precision=graph.precision,
        onnx=MODEL_FILE,
        inputs=graph.inputs,
    )
    with tempfile.TemporaryDirectory() as draft, draft_files(Path(draft), document) as files:
        Path(draft, MODEL_FILE).write_bytes(content)
        evaluator = evaluator_of(files, [load_input(item, files) for item in graph.inputs])
    checks = derive_checks(
        evaluator,
        graph.precision,
        report,
        lowerable=graph.lowerable,
        samples=seeded_samples(graph.inputs, evaluator.arguments),
    )
    # The standard defines these operators' integers exactly, so none may tip.
    for name, check in (own := checks[graph.precision]).items():
        if is_integer(check.dtype):
            own[name] = replace(check, tolerance=Tolerance(), tightening=None)
    outputs = store_checks(checks)
    document = document.model_copy(update={"outputs": tuple(output.spec for output in outputs)})
    write_case(folder, document, {MODEL_FILE: content, **files_of(outputs)})
