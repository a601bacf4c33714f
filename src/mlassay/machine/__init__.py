"""The host and its devices: facts, fitness, leases and resident processes."""
