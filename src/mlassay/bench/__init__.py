"""Timing cases, and comparing the times with another run's or with baselines.

Start at `benchmarking.benchmark_all`, which verifies each case and then has `sampling` time it.
`results` is the file that this gives. `comparison` judges two runs, and `baselines` one run against
stored figures. Both use `statistics` for times, and `programs` for the figures of a compile.
`layers` finds cliffs among layers, and their shares of their models.
`changed_kernels` times what differs between two sides.
"""
