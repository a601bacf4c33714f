"""Serves a small classifier on the loopback, where the hub has the Model Zoo's MNIST."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from file_server import FileServer
from onnx_samples import save_linear

_MNIST = "validated/vision/classification/mnist/model/mnist-12.onnx"

with TemporaryDirectory() as folder:
    model = save_linear(Path(folder, "model.onnx")).read_bytes()
server = FileServer()
server.files[f"onnxmodelzoo/legacy_models/resolve/main/{_MNIST}"] = model
print(server.url("").rstrip("/"), flush=True)
server.closing.wait()
