"""What holds a pipeline back, and what would help."""
