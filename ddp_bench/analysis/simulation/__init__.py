"""Predicts a loader's rate from its measured costs."""
