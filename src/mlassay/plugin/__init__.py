"""The pytest plugin. `pytest_plugins = ["mlassay.plugin"]` loads it into another project's tests.

Start at `hooks`. It sets up `run_state` (the configs and their probes), `collection` (an item for
each case and config), `distribution` (workers and shards) and `reporting` (results and summary).
`verdicts` keeps pytest's reports and the records in agreement. `fixture` and `onnx_models` serve
tests that are written in Python.

PYTEST_DONT_REWRITE: it has no assertions, and may be imported before pytest asks for it.
"""

pytest_plugins = ["mlassay.plugin.hooks"]
