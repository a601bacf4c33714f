"""Write the model that the guides use: three f16 layers, with a dynamic batch."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

model = parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    small (float16[batch, 64] features) => (float16[batch, 32] scores) {
        [first] a = Gemm<transB = 1>(features, first_weight, first_bias)
        b = Tanh(a)
        [second] c = Gemm<transB = 1>(b, second_weight, second_bias)
        d = Relu(c)
        [head] scores = Gemm<transB = 1>(d, head_weight, head_bias)
    }
""")
generator = np.random.default_rng(0)
for layer, (rows, columns) in {"first": (256, 64), "second": (128, 256), "head": (32, 128)}.items():
    for name, shape in {"weight": (rows, columns), "bias": (rows,)}.items():
        values = generator.normal(scale=columns**-0.5, size=shape).astype(np.float16)
        model.graph.initializer.append(numpy_helper.from_array(values, f"{layer}_{name}"))

path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
onnx.save(model, path)
