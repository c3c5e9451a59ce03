"""Retunes a DataLoader while it feeds a training job. docs/adaptive.md describes it."""
