"""What a watched job showed besides its times: its stacks, its unused workers, and a hang."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddp_bench.analysis.diagnosis.predictions import with_what_ifs
from ddp_bench.analysis.diagnosis.stages import images_of, making_stages, other_stages
from ddp_bench.base import units
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.run import Breakdown, Diagnosis, Finding, WhatIf
from ddp_bench.base.records.stacks import StackTimes
from ddp_bench.job.collector.loader_record import LoaderRecord
from ddp_bench.job.collector.tally import SettingTally

_UNUSUAL_WAIT = 5  # a hang lasts at least so many times the longest wait that did end
_LEAST_HANG_S = 5.0  # and at least this long
_MAIN_CAUSE = 0.1  # a hang that took this share of the time is the job's main cause
_BUSY_HELPERS = 0.2  # helpers that work for this share of a wait may be what it waits for


class OpenWait(NamedTuple):
    """A wait for a batch that never came."""

    seconds: float
    sentence: str
    where: str | None


def breakdown_of(tally: SettingTally, ranks: Sequence[int]) -> Breakdown:
    """Says where a batch's time goes on these ranks together, from their sampled stacks."""
    own = [tally.ranks[rank] for rank in ranks]
    making = StackTimes()
    in_rank = StackTimes()
    for rank in own:
        making.add(rank.worker_stacks if tally.settings.num_workers else rank.rank_stacks)
        in_rank.add(rank.rank_stacks)
    recorded, *sums_s = np.sum([rank.made for rank in own], axis=0).tolist()
    samples = sum(rank.samples for rank in own) / sum(rank.batches for rank in own)
    elsewhere = {
        stage.part: stage for times in (in_rank, making) for stage in other_stages(times, samples)
    }
    cpu_s, wait_s, helped_s = (seconds / (recorded or 1) for seconds in sums_s)
    stages = making_stages(making, cpu_s, wait_s, samples, helped_s) if recorded else ()
    return Breakdown(
        stages=tuple(stages),
        elsewhere=tuple(elsewhere.values()),
        images=images_of(making),
        approximate=making.approximate,
    )


def with_worker_limits(
    resources: Resources, record: LoaderRecord, tally: SettingTally
) -> Resources:
    """Adds how many workers a stream keeps busy, and the cores that they are bound to."""
    workers = tally.settings.num_workers
    nodes = record.nodes
    if workers > 1 and record.first_facts.spec.stream:
        busy = []  # for each rank, how many workers its batches would keep fully busy
        for periods in tally.by_rank:
            made = Counter(np.concatenate([each.records["worker"] for each in periods]).tolist())
            if made.total() >= 4 * workers:
                busy.append(round(made.total() / max(made.values())))
        if busy and min(busy) <= 0.75 * workers:
            resources = replace(resources, active_workers=min(busy))
    on_node = [rank for number, rank in tally.ranks.items() if nodes[number] == nodes[min(nodes)]]
    cores = len(frozenset().union(*(rank.worker_stacks.cores for rank in on_node)))
    if cores and cores / len(on_node) < resources.cores:
        resources = replace(resources, worker_cores=cores / len(on_node))
    return resources


def open_wait(record: LoaderRecord) -> OpenWait | None:
    """The longest wait for a batch that has not come, if it is long enough to be a hang."""
    number, rank = max(record.current.ranks.items(), key=lambda item: item[1].open_wait_s)
    if rank.open_wait_s < max(_LEAST_HANG_S, _UNUSUAL_WAIT * record.longest_wait_s):
        return None
    text = f"Rank {number} waited {units.duration(rank.open_wait_s)} for a batch that did not come"
    stuck = record.stuck.get(number)
    if stuck and stuck.site:
        who = "it" if stuck.worker is None else f"worker {stuck.worker}"
        text += f": {who} hung at {stuck.site.where or 'a call'} ({stuck.site.name})"
    return OpenWait(
        rank.open_wait_s, f"{text}.", stuck.site.where if stuck and stuck.site else None
    )


def with_hang(diagnosis: Diagnosis, record: LoaderRecord) -> Diagnosis:
    """Makes a hang the main cause, if it took much of the job's time."""
    hang = open_wait(record)
    ranks = record.current.ranks.values()
    others_s = max(rank.wait_s + rank.step_s for rank in ranks)
    if not hang or hang.seconds < _MAIN_CAUSE * (hang.seconds + others_s):
        return diagnosis
    change = f"Give the call that hangs{f' at {hang.where}' if hang.where else ''} a timeout."
    gain = 1 + hang.seconds / others_s
    what_if = WhatIf(
        change=change,
        gain=gain,
        measured=False,
        cause="hang",
        where=hang.where,
        kind="remove_cause",
    )
    found = {"bottleneck": "stalls", "cause": "hang", "where": hang.where}
    return with_what_ifs(
        diagnosis.model_copy(update=found).with_findings([Finding("cause", hang.sentence)]),
        [what_if],
    )


def with_other_load(diagnosis: Diagnosis, record: LoaderRecord) -> Diagnosis:
    """On a busy machine, blames the other programs for a wait that may be a wait for a core."""
    if not (record.other_load and _may_be_wait_for_core(diagnosis, record.chosen)):
        return diagnosis
    found = diagnosis.model_copy(update={"cause": "other_load", "where": None})
    kept = [what_if for what_if in diagnosis.what_ifs if what_if.cause != diagnosis.cause]
    return with_what_ifs(found.with_findings([Finding("cause", record.other_load)]), kept)


def _may_be_wait_for_core(diagnosis: Diagnosis, tally: SettingTally) -> bool:
    """Whether the cause is a wait for some thread or process whose own wait for a core is not seen.

    That is the thread that sends a worker's batches, or a dataset's helper threads and children.
    """
    if diagnosis.cause == "io":
        made = [rank.made for rank in tally.ranks.values()]
        return sum(m.helped_s for m in made) > _BUSY_HELPERS * sum(m.wait_s for m in made)
    return diagnosis.cause == "handoff"


def with_uneven_ranks(diagnosis: Diagnosis, record: LoaderRecord) -> Diagnosis:
    """Replaces the diagnosis if the ranks have unequal epochs: a job that hangs needs that
    first."""
    if not record.uneven_ranks:
        return diagnosis
    found = diagnosis.model_copy(update={"cause": "uneven_steps", "where": None})
    return with_what_ifs(found.with_findings([Finding("cause", record.uneven_ranks)]), [])
