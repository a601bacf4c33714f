"""What a workflow says of its jobs: one summary, one comment, one issue."""
