"""Child processes, the cache, downloads and facts about the machine."""
