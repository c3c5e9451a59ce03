"""The steps that consume batches."""
