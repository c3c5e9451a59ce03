"""Runs loaders of our own making and times them, for `sweep`, `tune`, `autotune` and `compare`."""
