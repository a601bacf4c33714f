"""Configs and their lists."""
