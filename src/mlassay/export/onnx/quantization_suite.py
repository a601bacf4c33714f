"""Making `suites/quantization`. Its references come from ONNX's own evaluator, in numpy."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from mlassay.export.case_folder import write_case
from mlassay.export.onnx.evaluator import draft_files, evaluator_of
from mlassay.export.onnx.float_networks import float_graphs
from mlassay.export.onnx.outputs import derive_outputs
from mlassay.export.onnx.quantized_operators import operator_graphs
from mlassay.export.onnx.small_graphs import SmallGraph
from mlassay.export.sdxl.selection import select
from mlassay.spec.case_file import CaseFile
from mlassay.system.download import Report
from mlassay.tensors.onnx_model import MODEL_FILE
from mlassay.tensors.values import load_input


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
        feeds = {item.name: load_input(item, files) for item in graph.inputs}
        evaluator = evaluator_of(files, list(feeds.values()))
    results = ReferenceEvaluator(model).run(None, feeds)
    references = {
        info.name: np.asarray(values)
        for info, values in zip(model.graph.output, results, strict=True)
    }
    outputs = derive_outputs(
        evaluator, graph.precision, report, lowerable=graph.lowerable, references=references
    )
    document = document.model_copy(update={"outputs": tuple(output.spec for output in outputs)})
    stored = {output.spec.file: output.content for output in outputs}
    write_case(folder, document, {MODEL_FILE: content, **stored})
