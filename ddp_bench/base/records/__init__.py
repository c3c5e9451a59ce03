"""Frozen records. Nothing here imports torch."""
