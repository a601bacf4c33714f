"""The models of configs, lists, suites and cases."""
