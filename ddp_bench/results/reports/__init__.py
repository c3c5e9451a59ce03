"""Records as text. Nothing here prints."""
