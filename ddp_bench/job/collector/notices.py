"""Warnings about a watched loader's figures and its recommendation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ddp_bench.base import units
from ddp_bench.base.records.history import LoaderHistory
from ddp_bench.base.records.run import Notice, Recommendation
from ddp_bench.job.collector.loader_record import LoaderRecord
from ddp_bench.job.collector.other_nodes import OtherNodes
from ddp_bench.job.collector.seen_causes import open_wait

_MANY_PAUSES = 0.25  # pauses are mentioned once they take this share of the counted time
_NAMED_RANKS = 8  # a warning lists no more ranks than this


def unseen_ranks(record: LoaderRecord, others: OtherNodes) -> set[int]:
    """The ranks that may read this loader, and of which nothing is known."""
    return (others.unseen(record.first_facts.world_size) | others.lost()) - record.latest.keys()


def _named(ranks: set[int]) -> str:
    """For example "rank 3", or "ranks 1, 2 and 5 more"."""
    text = "ranks " if len(ranks) > 1 else "rank "
    text += ", ".join(map(str, sorted(ranks)[:_NAMED_RANKS]))
    if len(ranks) > _NAMED_RANKS:
        text += f" and {len(ranks) - _NAMED_RANKS} more"
    return text


def labelled(found: Iterable[tuple[str, Notice]]) -> Iterator[Notice]:
    """Each warning once, after the names of the loaders that it is about."""
    labels = defaultdict[Notice, list[str]](list)
    for label, notice in dict.fromkeys(found):
        labels[notice].append(label)
    for notice, names in labels.items():
        yield _notice(notice.kind, f"{', '.join(names)}: {notice.message}")


def machine_notices(records: Iterable[LoaderRecord]) -> list[Notice]:
    """The warning that other programs kept the cores busy, which bears on every figure."""
    messages = [record.other_load for record in records if record.other_load]
    return [_notice("other_load", messages[0])] if messages else []


def _notice(kind: str, message: str) -> Notice:
    return Notice(kind=kind, message=message)


def _left_out(record: LoaderRecord) -> Iterator[Notice]:
    """Warns of the batches and steps that the figures leave out."""
    ranks = [tally.ranks[min(tally.ranks)] for tally in record.tallies.values()]
    if skipped := sum(rank.skipped.batches for rank in ranks if rank.skipped):
        yield _notice(
            "skipped_batches",
            f"its first {skipped:,} batches had no step, as when a resumed job skips them. They "
            "are not in the figures.",
        )
    if steps := sum(rank.replayed_steps for rank in ranks):
        seconds = units.duration(sum(rank.replayed_s for rank in ranks))
        yield _notice(
            "replayed_batches",
            f"{steps:,} steps ({seconds}) came after its last batch, as when itertools.cycle "
            "replays batches. They are not in the figures, and repeat the same augmentations.",
        )


def notices(
    record: LoaderRecord,
    history: LoaderHistory,
    pick: Recommendation | None,
    others: OtherNodes,
    final: bool,
) -> Iterator[Notice]:
    """All the warnings about one loader. `final` says that the job has ended."""
    facts = record.first_facts
    if record.trains and (unseen := unseen_ranks(record, others)):
        yield _notice(
            "some_ranks",
            f"these are the figures of only {len(record.latest)} of the job's {facts.world_size} "
            f"ranks. Nothing came from {_named(unseen)}, so what looks like a step may be a wait "
            "for their data. Put `run` around the command on every node.",
        )
    elif record.trains and len(record.latest) < facts.world_size:
        yield _notice(
            "some_ranks",
            f"{len(record.latest)} of the job's {facts.world_size} ranks read this loader.",
        )
    if record.trains and final and (lost := others.lost() & record.latest.keys()):
        yield _notice(
            "lost_ranks",
            f"the last figures of {_named(lost)} never came, so theirs end earlier than the job.",
        )
    if facts.in_background:
        yield _notice(
            "background_thread",
            "a background thread reads this loader. The rate is the job's, but the wait is that "
            "thread's, and the training loop may wait less.",
        )
    ranks = [rank for tally in record.tallies.values() for rank in tally.ranks.values()]
    counted_s = sum(rank.wait_s + rank.step_s for rank in ranks) / len(record.latest)
    if record.trains and history.paused_s > _MANY_PAUSES * counted_s:
        yield _notice(
            "pauses",
            f"{units.duration(history.paused_s)} looked like checkpoints, validation or compiling "
            f"and are not in the rate, which covers {units.duration(counted_s)}.",
        )
    yield from _left_out(record)
    if record.uneven_ranks:
        yield _notice("uneven_steps", record.uneven_ranks)
    if hang := open_wait(record):
        yield _notice("hang", hang.sentence)
    if growth := record.memory_growth.found:
        yield _notice(
            "memory_growth",
            f"its workers' memory keeps growing, by {units.size(round(60 * growth.bytes_per_s))} a "
            f"minute ({units.size(growth.grown_bytes)} so far). Look for a leak, a cache with no "
            "limit, or Python lists that reading copies into each worker.",
        )
    if record.advice and record.advice.note:
        yield _notice("not_tuned", record.advice.note)
    if reason := record.policy.changes_as_it_is_read():
        yield _notice("changes_itself", reason)
    if pick and pick.predicted:
        yield from record.policy.notices(pick.settings)
