"""Real matmuls to compile, and made-up kernels for tests that need no compiler."""

from mlassay.backends.iree.kernels import kernel_named
from mlassay.metrics import kernel_figures

GFX90A = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx90a"]
# With 154 rows, this takes a matmul off the matrix cores and makes it spill.
SPILLING = "--iree-codegen-llvmgpu-use-tile-and-fuse-matmul=false"
SQUARES = """
func.func @main(%x: tensor<4096xf32>) -> tensor<4096xf32> {
  %y = arith.mulf %x, %x : tensor<4096xf32>
  return %y : tensor<4096xf32>
}
"""


def matmuls(*types, rows=64, columns=64, depth=64):
    """Return a function with one matmul for each pair of an input and a result type."""
    arguments, body, results = [], [], []
    for n, (narrow, wide) in enumerate(types):
        a, b = f"tensor<{rows}x{depth}x{narrow}>", f"tensor<{depth}x{columns}x{narrow}>"
        c, zero = f"tensor<{rows}x{columns}x{wide}>", "0" if wide[0] == "i" else "0.0"
        arguments += [f"%a{n}: {a}", f"%b{n}: {b}"]
        body += [
            f"%z{n} = arith.constant dense<{zero}> : {c}",
            f"%c{n} = linalg.matmul ins(%a{n}, %b{n} : {a}, {b}) outs(%z{n} : {c}) -> {c}",
        ]
        results.append(c)
    values, result_types = ", ".join(f"%c{n}" for n in range(len(types))), ", ".join(results)
    lines = [*body, f"return {values} : {result_types}", "}"]
    return "\n".join([f"func.func @main({', '.join(arguments)}) -> ({result_types}) {{", *lines])


def kernel(number, what="matmul_64x64x64_f16xf16xf32", launches=1, **facts):
    known = {"vector_spills": 0, "matrix_instructions": {"f16": 8}, "code_bytes": 100}
    return kernel_named(f"main_dispatch_{number}_{what}", launches).model_copy(update=known | facts)


def with_kernels(*kernels):
    """Return the fields of a record whose program has these kernels."""
    return {"kernels": list(kernels), "metrics": kernel_figures(kernels)}
