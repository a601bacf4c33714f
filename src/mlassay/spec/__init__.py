"""Configs and cases: their models and their readers."""
