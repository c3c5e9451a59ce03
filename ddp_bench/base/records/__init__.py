"""The immutable records that the package's layers pass to each other, and the parsers of flags.

Nothing here imports torch.
"""
