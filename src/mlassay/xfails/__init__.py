"""Editing XFAIL lists to match a run."""
