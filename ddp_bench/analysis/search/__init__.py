"""Which settings to try, how often, and which to recommend. Knows nothing of processes."""
