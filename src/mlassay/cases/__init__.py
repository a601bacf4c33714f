"""The case formats, one module each, and the walk that finds cases."""
