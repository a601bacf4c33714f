"""All that knows GitHub: the plan, verdicts, the comment, the issue and the history branch."""
