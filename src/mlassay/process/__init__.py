"""Child processes: deadlines, bounded output and clean-up.

Start at `running.run_tool`. `preloaded` forks Python tools from a warm server, `signals` ends
children with their parent, and `progress` says what a long one is doing.
"""
