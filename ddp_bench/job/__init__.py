"""Watches and retunes the user's own training job, for `run` and `adaptive`."""
