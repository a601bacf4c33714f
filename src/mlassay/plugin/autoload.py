"""Loads the plugin for plain `pytest` in mlassay's own checkout, and does nothing anywhere else.

The checkout's conftest.py is not enough: pytest looks for it beside the paths on the command line,
so `pytest --config-files /elsewhere/config.json` would never find it.
"""

from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    checkout = Path(__file__).resolve().parents[3]
    in_checkout = (checkout / "src" / "mlassay").is_dir() and Path.cwd().is_relative_to(checkout)
    ini = early_config.inipath
    if in_checkout and not (ini and ini.resolve().is_relative_to(checkout)):
        early_config.pluginmanager.import_plugin("mlassay.plugin.hooks")
