"""What the machine has, and what is being used of it."""
