"""Evaluating a case that is not written yet."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors.numpy import load_file

from mlassay.cases.calibration import Calibration, reseeded
from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import CaseFile, InputSpec
from mlassay.cases.case_json import cases_of
from mlassay.cases.suite import Suite
from mlassay.cases.values import made_input
from mlassay.graphs.onnx_graphs import read_graph
from mlassay.numerics.element_types import Tensor
from mlassay.references.evaluator import (
    Evaluator,
)
from mlassay.storage.cache import Cache


@contextmanager
def draft_files(folder: Path, document: CaseFile) -> Iterator[FileFinder]:
    """Treat a document as the case of `folder`, with a cache that is then thrown away."""
    case = cases_of(document, folder, Suite(folder.parent))[0]
    with tempfile.TemporaryDirectory(prefix="mlassay-") as cache:
        yield FileFinder(case, Cache(Path(cache)))


def evaluator_of(files: FileFinder, inputs: Sequence[Tensor]) -> Evaluator:
    """Assemble the model as a test would, so that the references hold for what gets run."""
    model = files.case.onnx_model(files)
    graph = read_graph(model.bare_graph or model.path)
    weights = load_file(str(model.weights.source)) if model.weights else {}
    arguments = [*inputs, *(weights[info.name] for info in graph.graph.input[len(inputs) :])]
    return Evaluator(files.locate(str(files.case.onnx)), graph, arguments)


def seeded_samples(specs: Sequence[InputSpec], values: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the inputs on which a config calibrates unless it is given others."""
    count = Calibration().samples if any(spec.seeded for spec in specs) else 1
    return [
        [
            made_input(reseeded(spec, step)) if spec.seeded else own
            for spec, own in zip(specs, values, strict=False)
        ]
        for step in range(1, count + 1)
    ]
