"""Checks datasets, and says in `policy` which settings a loader may have."""
