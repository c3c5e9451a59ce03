"""Times the loaders of the user's own training loop, from inside the job."""
