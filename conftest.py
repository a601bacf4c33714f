pytest_plugins = ["mlassay.plugin.hooks"]
