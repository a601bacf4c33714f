"""Configs: which stack compiles a case, with which options, and what is expected to fail.

Start at `configs.load_configs`. `lists` has the skip and expected-failure lists, and `checks` the
rules of `mlassay check`, which asks `python_tests` before it calls an entry stale. `reading` reads
every JSON5 file that people write, cases and suites too.
"""
