"""The stacks under test. Only they know a tool's flags and read its output.

Start at `interface`, which is what a back end must offer, and `job`, which is what it works with.
`iree`, `migraphx`, `onnxruntime` and `pytorch` implement it, the last three through `workers`. The
other modules are shared: `faults`, `quantization`, `bundle`, `amdgpu` and `rocm`.
"""
