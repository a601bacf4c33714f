"""What people read after a run, made from records alone."""
