"""Reference outputs, their tolerances, and the proof that a check can fail."""
