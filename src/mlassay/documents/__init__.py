"""Reading and editing the JSON5 files that people write."""
