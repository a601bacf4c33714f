"""The pytest plugin. `hooks` is the module to load."""
