"""A DataLoader iterator whose workers can change in mid-epoch. It decides nothing itself."""
