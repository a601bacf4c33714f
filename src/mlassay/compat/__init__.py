"""What keeps programs written against an earlier release working. Nothing else uses it."""
