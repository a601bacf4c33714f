"""What people read after a run, made from records alone.

Each command has a module that gives its `Verdict` and its Markdown: `summary` for tests,
`benchmarks`, `comparison`, `regressions` for a history, `triage` and `sensitivity`. Start at
`summary.render_summary`. `layers` is a part of the first three. Tables and phrases come from
`mlassay.text`.
"""
