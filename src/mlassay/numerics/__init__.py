"""Element types, seeded values and tensor comparison."""
