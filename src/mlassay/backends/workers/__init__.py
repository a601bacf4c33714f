"""Running a stack that is a Python library in a process of its own."""
