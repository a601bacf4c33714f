"""Imported by the server that forks workers: loading the libraries takes longer than most cases."""

import ctypes
import os

import mlassay.backends.migraphx.bindings  # noqa: F401

ctypes.CDLL(os.environ["MLASSAY_MIGRAPHX_LIBRARY"])
