"""Write two small f32 models with a dynamic batch, and samples for the first, into this folder."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEADER = '<ir_version: 10, opset_import: ["" : 18]>'
HERE = Path(__file__).parent
generator = np.random.default_rng(0)


def save(name, text, **shapes):
    model = parser.parse_model(f"{HEADER} {name} {text}")
    for weight, shape in shapes.items():
        values = generator.normal(scale=np.prod(shape[1:]) ** -0.5, size=shape)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), weight))
    onnx.save(model, HERE / f"{name}.onnx")


save(
    "classifier",
    """(float[batch, 3, 8, 8] image) => (float[batch, 10] logits) {
        a = Conv<strides = [2, 2]>(image, filters)
        b = Relu(a)
        c = Flatten(b)
        logits = Gemm<transB = 1>(c, head)
    }""",
    filters=(8, 3, 3, 3),
    head=(10, 72),
)
save(
    "encoder",
    """(float[batch, tokens, 32] x) => (float[batch, tokens, 32] y) {
        a = MatMul(x, up)
        b = Tanh(a)
        y = MatMul(b, down)
    }""",
    up=(32, 32),
    down=(32, 32),
)
np.savez(HERE / "images.npz", image=generator.uniform(-1, 1, (32, 3, 8, 8)).astype(np.float32))
