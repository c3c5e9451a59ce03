"""A cache of decoded images, shared by all the workers of a node."""
