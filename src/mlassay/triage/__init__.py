"""From a red test to its cause: bisecting releases, flags and layers, and writing reproducers."""
