"""Ways of giving each of a stream's samples an id, so that a repeat can be recognised.

A digest of the whole sample is not enough. Augmentation makes two reads of a sample differ, and a
dataset that makes its own batches groups the samples differently each time. So there are several
views, which differ in three ways:

The level is either the items that the dataset yields, or their rows, if those items are batches.
The read is either natural or frozen (see the package's docstring). And the id covers either all of
a sample's fields, or only the steady ones, which a second read gave again. A field is one column of
a `Pass`'s table of digests.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ddp_bench.checks.audit.evidence import Ints, Pass, Stream
from ddp_bench.checks.audit.repeats import identities, is_identifying

Columns = list[int]


@dataclass(frozen=True)
class View:
    """An id for every sample that the ranks read, by one way of recognising samples."""

    ids: list[Ints]  # by rank
    workers: list[Ints]  # the worker that made each sample
    whole: bool  # every field counts towards the id
    repeatable: bool  # a sample gets the same id whenever and wherever it is read
    frozen: bool = False  # it was read with the generators reset, which may change the sampling


def views_of(streams: Sequence[Stream]) -> list[View]:
    """Every view that the evidence allows. The first is that of whole items in the natural read."""
    views: list[View] = []
    batches = _yields_batches(streams)
    for level, (natural, again, frozen) in enumerate(_levels(streams)):
        found = list(_views(natural, again, frozen[0] if frozen else None))
        if frozen and _augmented_columns(natural, frozen[0]):
            found += [replace(view, frozen=True) for view in _views(*frozen, None)]
        # A batch's id depends on the grouping, and a frozen row's on its place in the batch.
        for view in found:
            is_unsteady = view.frozen if level else batches
            views.append(replace(view, repeatable=False) if is_unsteady else view)
    return views


def is_augmented(streams: Sequence[Stream]) -> bool:
    """Whether random draws alter its samples, as opposed to ordering, choosing or making them."""
    levels = list(_levels(streams))
    natural, _, frozen = levels[-1 if _yields_batches(streams) else 0]
    return bool(frozen and _augmented_columns(natural, frozen[0]))


def samples_of(streams: Sequence[Stream]) -> list[Pass]:
    """Each rank's natural read, row by row if the dataset makes its own batches."""
    natural, _, _ = list(_levels(streams))[-1 if _yields_batches(streams) else 0]
    return natural


def _yields_batches(streams: Sequence[Stream]) -> bool:
    """Whether its items have rows that look like samples, and not like the tokens of one."""
    return any(
        is_identifying(identities(rows.fields[rows.workers == 0][:64]))
        for stream in streams
        if (rows := stream.natural.rows)
    )


def _levels(
    streams: Sequence[Stream],
) -> Iterator[tuple[list[Pass], list[Pass] | None, tuple[list[Pass], list[Pass]] | None]]:
    """Each rank's natural read, second read and frozen reads: of items, then of their rows."""
    reads: list[list[Pass | None]] = [
        [stream.natural, stream.next_epoch, *(stream.frozen or (None, None))] for stream in streams
    ]
    for level in reads, [[read and read.rows for read in rank] for rank in reads]:
        natural, again, frozen, frozen_again = map(_of_all_ranks, zip(*level, strict=True))
        if natural:
            yield natural, again, (frozen, frozen_again) if frozen and frozen_again else None


def _of_all_ranks(reads: Sequence[Pass | None]) -> list[Pass] | None:
    """The reads, if every rank has one."""
    present = [read for read in reads if read]
    return present if len(present) == len(reads) else None


def _views(
    reads: list[Pass], again: list[Pass] | None, frozen: list[Pass] | None
) -> Iterator[View]:
    """The view by all fields, and the one by the steady fields if only some are steady.

    `again` is a second read of the same data, which shows whether an id is repeatable.
    """

    def view(columns: Columns | None) -> View:
        repeatable = again is not None and _recurs(again, reads, columns)
        # An augmentation that is seeded by the rank repeats in a second read, but not when frozen.
        repeatable = repeatable and (frozen is None or _recurs(frozen, reads, columns))
        ids = [_ids(read, columns) for read in reads]
        workers = [read.workers for read in reads]
        return View(ids, workers, columns is None, repeatable)

    yield view(None)
    if again and (width := _width(reads, again)):
        steady = [column for column in range(width) if _recurs(again, reads, [column])]
        if 0 < len(steady) < width and _recurs(again, reads, steady):
            yield view(steady)


def _augmented_columns(natural: list[Pass], frozen: list[Pass]) -> Columns:
    """The fields that depend on random draws: freezing the generators changes their values."""
    if _collapses(natural, frozen):
        return []
    columns = range(_width(natural, frozen))
    return [column for column in columns if not _recurs(frozen, natural, [column])]


def _collapses(natural: list[Pass], frozen: list[Pass]) -> bool:
    """Whether a field that tells samples apart no longer does once the generators are frozen."""
    return any(
        _distinct(still, column) < 0.1 * min(_distinct(read, column), len(still.fields))
        for column in range(_width(natural, frozen))
        for read, still in zip(natural, frozen, strict=True)
        if is_identifying(read.fields[read.workers == 0, column][:64])
    )


def _distinct(read: Pass, column: int) -> int:
    return len(np.unique(read.fields[:, column]))


def _recurs(again: list[Pass], first: list[Pass], columns: Columns | None) -> bool:
    """Whether the values of a second read were in the first, on any rank. If the first did not
    reach the stream's end, a shuffle leaves only some in common."""
    known, seen = (np.concatenate([_ids(r, columns) for r in reads]) for reads in (first, again))
    least = 0.9 if all(read.complete for read in first) else 0.05
    return bool(len(seen) and np.isin(seen, known).mean() >= least)


def _ids(read: Pass, columns: Columns | None) -> Ints:
    """An id for each sample, from those fields, or from all for None."""
    return identities(read.fields if columns is None else read.fields[:, columns])


def _width(*groups: list[Pass]) -> int:
    """The number of fields that every read has; 0 if they differ."""
    widths = {read.fields.shape[1] for reads in groups for read in reads}
    return widths.pop() if len(widths) == 1 else 0
