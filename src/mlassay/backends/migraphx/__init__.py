"""AMD's MIGraphX, through its Python module or its C library. Start at `backend`.

`config`, `installation`, `timing`, `driver` and `diagnostics` serve it in the harness. `worker` and
`bindings` run in the child, and keep to the standard library of Python 3.10.
"""
