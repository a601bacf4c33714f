"""Running a stack that is a Python library in a process of its own.

`client` is the harness's end and `serving` the child's. `probing` has the trivial model that a
config is tried on, and `reproducing` replays a job's requests without mlassay.
`linking` is for a case that calls several models.
"""
