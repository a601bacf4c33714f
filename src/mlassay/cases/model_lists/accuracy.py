"""What the float model gives on a row's samples: the other side of every figure of accuracy."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from mlassay.cases.bare_onnx import BareOnnxCase
from mlassay.cases.builder import CaseBuilder, evaluator_of
from mlassay.cases.calibration import Sample, digest_of_sample
from mlassay.cases.case import Case, FileFinder
from mlassay.cases.case_json import JsonCase
from mlassay.cases.onnx_model import graph_names
from mlassay.errors import BadFileError
from mlassay.numerics.element_types import Tensor
from mlassay.storage.cache import code_digest


def float_outputs(samples: Sequence[Sample], files: FileFinder) -> list[Tensor]:
    """Return the first output for each sample, computed in f32 by ONNX Runtime without fusing."""
    files = replace(files, case=_float_model(files))
    names = graph_names(files.locate(str(files.case.onnx)), files)
    if lacking := set(names.inputs) - samples[0].keys():
        raise BadFileError(f"the float model takes '{min(lacking)}', which the model does not")

    def build(folder: Path) -> None:
        from mlassay.references.evaluator import ONNXRUNTIME, TO_F32, widened

        files.report("running the float model on the samples")
        inputs = [[sample[name] for name in names.inputs] for sample in samples]
        evaluator = evaluator_of(files, inputs[0])
        runs = evaluator.run_each(widened(evaluator.graph, TO_F32), inputs, ONNXRUNTIME)
        for index, run in enumerate(runs):
            np.save(folder / f"{index}.npy", run[names.outputs[0]])

    key = [
        files.case.onnx_model(files).digest,
        list(map(digest_of_sample, samples)),
        [version("onnxruntime"), code_digest("references")],
    ]
    folder = files.cache.entry("float-outputs", key, build).folder
    return [np.load(folder / f"{index}.npy", "r") for index in range(len(samples))]


def _float_model(files: FileFinder) -> Case:
    """Return the row's own model, or the one that it names, fixed to the row's shapes."""
    case = files.case
    other = case.row and case.row.float_model
    if isinstance(other, BareOnnxCase):
        path = other.graph_file(replace(files, case=other))
        other = CaseBuilder(onnx=path.name).case(path.parent)
    if isinstance(other, JsonCase):
        document = other.document.model_copy(update={"dynamic_shapes": True, "outputs": ()})
        other = replace(other, document=document, input_specs=case.input_specs)
    if not (model := other or case).onnx:
        raise BadFileError(model.problem or "accuracy needs the float model as ONNX")
    return model
