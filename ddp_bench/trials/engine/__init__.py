"""Runs trials: their windows and failures, the memory budget and data safety."""
