"""The one timed loop, and the rank that runs it."""
