"""Child processes: deadlines, bounded output and clean-up."""
