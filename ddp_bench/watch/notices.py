"""Warnings about a watched loader's figures and its recommendation."""

from collections.abc import Iterator

from ddp_bench import units
from ddp_bench.schema.history import LoaderHistory
from ddp_bench.schema.run import Notice, Recommendation
from ddp_bench.watch.loader_record import LoaderRecord

_MANY_PAUSES = 0.25  # of the counted time


def notices(
    record: LoaderRecord, history: LoaderHistory, pick: Recommendation | None
) -> Iterator[Notice]:
    facts = record.first_facts

    def notice(kind: str, message: str) -> Notice:
        return Notice(kind=kind, message=f"{record.name}: {message}")

    if record.trains and len(record.latest) < facts.world_size:
        yield notice(
            "some_ranks",
            f"these are the figures of {len(record.latest)} of the job's {facts.world_size} "
            "ranks. The others are on other nodes, or do not read this loader themselves.",
        )
    if facts.in_background:
        yield notice(
            "background_thread",
            "a background thread reads this loader. The rate is the job's, but the wait is that "
            "thread's, and the training loop may wait less.",
        )
    ranks = [rank for tally in record.tallies.values() for rank in tally.ranks.values()]
    counted_s = sum(rank.wait_s + rank.step_s for rank in ranks) / len(record.latest)
    if record.trains and history.paused_s > _MANY_PAUSES * counted_s:
        yield notice(
            "pauses",
            f"{units.duration(history.paused_s)} looked like checkpoints, validation or compiling "
            f"and are not in the rate, which covers {units.duration(counted_s)}.",
        )
    if record.advice and record.advice.note:
        yield notice("not_tuned", record.advice.note)
    if pick and pick.predicted:
        yield from (notice(n.kind, n.message) for n in record.policy.notices(pick.settings))
