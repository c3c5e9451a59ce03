"""Child processes: ending them, their heartbeats and their stacks."""
