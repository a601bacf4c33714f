"""IREE, through its command-line tools. Start at `backend`.

- `config` and `compile_flags`: its keys in a config, and the files that flags name.
- `compiler`, `runtime` and `timing`: one stage each. `kernels` describes what was compiled.
- `resident`: the quick way to run small programs. `resident_device` is the child's end of it.
- `tools` finds the binaries, `diagnostics` reads their output, and `reproducing` writes their calls
  into a reproducer.
"""
