"""Timing cases, comparing runs, and finding changes in their history."""
