"""What was counted in batches of token sequences.

A position is one cell of a batch's `input_ids`. It holds either a token or padding.
"""

from ddp_bench.base.records.base import Record


class TokenCounts(Record):
    """The tokens in the batches of one `Observation`, on all ranks."""

    tokens: int  # without padding
    positions: int  # tokens and padding

    # The rest describes the latest batches, and is what advice on padding is worked out from.
    lengths: tuple[int, ...] = ()  # evenly spaced quantiles of the rows' lengths
    rows_per_batch: int | None = None
    fixed_width: int | None = None  # the length that every batch is padded to, if there is one
    width_multiple: int = 1  # what divides all batches' widths, as with `pad_to_multiple_of`
    epoch_batches: int | None = None  # on each rank
    # The share of the step that ranks wait for the one with the most positions. It is predicted,
    # by taking a step's time to be proportional to its positions. None on one rank.
    imbalance: float | None = None
