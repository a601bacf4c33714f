"""Make the references of a torch_ops suite with PyTorch, and put them in an artifact folder.

Usage: torch_ops_references.py GENERATED ARTIFACTS

The suite then runs unchanged and downloads nothing. This shares no code with mlassay's reader, so
it checks how that draws the inputs too.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional


def permuted(tensor, layout, wanted):
    return tensor.permute([layout.index(axis) for axis in wanted])


def convolution(name, image, kernel):
    image_layout, kernel_layout = name.split("_")
    image, kernel = permuted(image, image_layout, "nchw"), permuted(kernel, kernel_layout, "fchw")
    return permuted(functional.conv2d(image, kernel, padding=1), "nchw", image_layout)


def matmul_as_in(source, a, b, bias=None, _accumulator=None):
    """Go by the operations in the source: some folders' names promise what their tests lack."""
    result_type = a.dtype
    if "bf16" in source:
        a, b = a.bfloat16(), b.bfloat16()
    if re.search(r"transpose\.int %arg0", source):
        a = a.T
    elif "transpose.int" in source:
        b = b.T
    if a.is_floating_point():  # Without the right CPU, PyTorch is slow in 16 bits.
        result = (a.float() @ b.float()).to(a.dtype)
    else:
        result = (a.float() @ b.float()).long().to(a.dtype)
    if "aten.add" in source:
        result += bias
    return (functional.gelu(result) if "gelu" in source else result).to(result_type)


def reference_of(folder, test):
    np.random.seed(test["seed"])
    inputs = [
        torch.from_numpy(
            (f["coeff"] * np.random.rand(*f["shape"]) + f["offset"]).astype(f["dtype"])
        )
        for f in (argument["Formula"] for argument in test["flat_args"])
    ]
    if folder.parent.name == "ConvForward":
        return convolution(folder.name, *inputs)
    return matmul_as_in((folder / test["file_name"]).read_text(), *inputs)


def main(generated, artifacts):
    (downloads := artifacts / "azure").mkdir(parents=True)
    manifest = {}
    for file in sorted(generated.rglob("run_module_io.json")):
        test, folder = json.loads(file.read_text()), file.parent
        if test["mode"] == "compare":
            name = manifest[test["expected_output"][0]["url"]] = (
                f"{folder.parent.name}-{folder.name}.npy"
            )
            np.save(downloads / name, reference_of(folder, test).contiguous().numpy())
    (downloads / "manifest.json").write_text(json.dumps(manifest, indent=2))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
