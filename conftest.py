def pytest_addoption(pluginmanager):
    # Not `pytest_plugins`, which pytest refuses when a path on the command line moves its root.
    pluginmanager.import_plugin("mlassay.plugin.hooks")
