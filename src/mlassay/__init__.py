"""A regression and benchmark suite for ML compilers."""
