"""Ranks: starting or joining them, calling them, and ending them."""
