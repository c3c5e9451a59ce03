"""Runs and tuning answers on disk."""
