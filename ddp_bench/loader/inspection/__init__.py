"""Inspecting and copying the user's loaders, datasets and batches."""
