"""A regression and benchmark suite for ML compilers.

PYTEST_DONT_REWRITE: `mlassay run` imports this package before pytest starts.
"""
