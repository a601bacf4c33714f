"""From a red test to its cause: bisecting releases, flags and layers, and writing reproducers.

Start at `trials.py`, through which every search runs its tests. The searches are `releases.py`,
`flags.py`, `layers/` and `repro.py`, and `explaining.py` runs them all for `mlassay triage`. They
print progress and return data, which `mlassay.report.triage` renders.
"""
