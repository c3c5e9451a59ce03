"""Keeps runs on disk (`store`), and turns them into text, tables and pages (`reports`)."""
