"""The history of nightly runs: its store, its series, and the regressions in them."""
