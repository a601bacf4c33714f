"""Tensors: their types, their files, seeded values, and comparison with a reference.

Start at `compare.compare`, which gives the verdict on one output. Tolerances are only applied
here; `references` derives them.
"""
