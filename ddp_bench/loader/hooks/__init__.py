"""Instruments DataLoader: notices each loader, and records what each batch costs."""
