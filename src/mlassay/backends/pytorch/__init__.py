"""PyTorch, eager or through `torch.compile`. Start at `backend`.

A module in MLIR's torch dialect is PyTorch's own exported program, spelled another way, so a case
needs no further file. `translation` lists the module's operators as JSON, and `graphs` makes a
PyTorch module of that list, with the help of `fusing`. Those two and `worker` run in the child,
which needs only torch. `resident` keeps a GPU open for layers.
"""
