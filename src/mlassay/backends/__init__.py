"""The stacks under test. Only they know a tool's flags and read its output."""
