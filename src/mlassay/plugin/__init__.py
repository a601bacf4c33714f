"""The pytest plugin. `pytest_plugins = ["mlassay.plugin"]` loads it into another project's tests.

PYTEST_DONT_REWRITE: it has no assertions, and may be imported before pytest asks for it.
"""

pytest_plugins = ["mlassay.plugin.hooks"]
