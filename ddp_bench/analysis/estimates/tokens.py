"""Sums the tokens and padding in the records of batches, as `TokenCounts`."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ddp_bench.base.records.trace import Array

if TYPE_CHECKING:  # a rank that is only watched adds up the sums, and is spared pydantic
    from ddp_bench.base.records.tokens import TokenCounts

_QUANTILES = 64  # the sequences' lengths are stored as so many quantiles
_LEAST_BATCHES = 4  # fewer batches say nothing of how they are padded
# The share of batches whose padding may be unknown. Packed text looks padded now and then.
_MOST_UNTOLD = 0.05


class TokenSums(NamedTuple):
    """Sums over the recorded batches that were token sequences."""

    batches: int = 0  # those whose tokens could be told from their padding
    untold: int = 0  # those whose tokens could not
    tokens: int = 0
    positions: int = 0

    @classmethod
    def of(cls, records: Array) -> "TokenSums":
        told = records[_is_told(records)]
        untold = int((records["tokens"] < 0).sum())
        return cls(len(told), untold, int(told["tokens"].sum()), int(told["positions"].sum()))

    def plus(self, other: "TokenSums") -> "TokenSums":
        return TokenSums(*(own + more for own, more in zip(self, other, strict=True)))

    @property
    def are_known(self) -> bool:
        """Whether enough batches could be counted for the sums to be reported."""
        return self.untold < _MOST_UNTOLD * self.batches

    def over(self, batches: float) -> tuple[float, float]:
        """The tokens and the positions in so many batches like these."""
        return self.tokens * batches / self.batches, self.positions * batches / self.batches


def token_counts(
    sums: TokenSums, batches: float, latest: Sequence[Array], epoch_batches: int | None
) -> "TokenCounts | None":
    """The counts for `batches` batches on all ranks. None unless they are token sequences.

    `latest` holds each rank's latest records, whose `batch` numbers are the same for one step.
    """
    from ddp_bench.base.records.tokens import TokenCounts

    latest = [records[_is_told(records)] for records in latest]
    if not sums.are_known or not len(rows := np.concatenate(latest)):
        return None
    tokens, positions = sums.over(batches)
    widths = np.unique(rows["positions"] // rows["rows"]).tolist()
    is_telling = len(rows) >= _LEAST_BATCHES
    quantiles = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return TokenCounts(
        tokens=round(tokens),
        positions=round(positions),
        lengths=tuple(np.quantile(rows["lengths"], quantiles).round().astype(int).tolist()),
        rows_per_batch=int(np.median(rows["rows"])),
        fixed_width=widths[0] if len(widths) == 1 and is_telling else None,
        width_multiple=math.gcd(*widths) if len(widths) >= _LEAST_BATCHES else 1,
        epoch_batches=epoch_batches,
        imbalance=_imbalance(latest),
    )


def _is_told(records: Array) -> Array:
    """Marks the records whose tokens could be told from their padding."""
    return np.asarray((records["positions"] > 0) & (records["tokens"] >= 0))


def _imbalance(by_rank: Sequence[Array]) -> float | None:
    """The share of each step's widest batch by which the mean rank's batch falls short."""
    steps = reduce(np.intersect1d, [records["batch"] for records in by_rank])
    if len(by_rank) < 2 or len(steps) < _LEAST_BATCHES:
        return None
    ordered = (records[records["batch"].argsort()] for records in by_rank)
    positions = np.array([each["positions"][each["batch"].searchsorted(steps)] for each in ordered])
    return float(1 - positions.mean(axis=0).sum() / positions.max(axis=0).sum())
