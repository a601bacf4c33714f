"""Files, the cache and downloads."""
