"""Editing configs' XFAIL lists so that they match a run: `mlassay update-xfails`.

Start at `plan_update` in `updates.py`, which decides what entries to add and remove. `editing.py`
makes those changes in a file's text, and shows them as a diff.
"""
