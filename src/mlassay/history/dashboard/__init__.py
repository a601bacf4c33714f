"""The dashboard: one HTML file made from a history."""
