"""The history of nightly runs, and the regressions in it.

`store` writes runs to disk, and `importing` adds times from other tools. `series.load_history`
reads them back. `findings.analyse` runs the detector (`change_points`) on each series, and
`absences` finds what has stopped reporting. `review.Review` gathers both, for `history check` and
for the `dashboard`.
"""
