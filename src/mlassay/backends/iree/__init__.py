"""IREE, through its command-line tools."""
