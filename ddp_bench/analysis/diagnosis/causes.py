"""The causes that a loader's measurements show, each with its remedy and the costs after it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ddp_bench.analysis.diagnosis.cache_advice import Room, cache_advice
from ddp_bench.analysis.diagnosis.stage_costs import StageCosts, with_fewer_bytes, with_one_tensor
from ddp_bench.base import units
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Breakdown, CauseKind, Stage, WhatIfKind
from ddp_bench.base.records.stacks import COLLATING, DECODING, GARBAGE, OTHER, READING, UNEXPLAINED
from ddp_bench.base.records.trial import Trial

_MOST_STAGES = 3  # only the costliest stages become causes
_SMALL_STAGE = 0.1  # a function's lines with less of the time each are taken together
_SLOWEST_COPY = 4e9  # bytes a second, into shared memory
_OFTEN = 20  # a snapshot in fewer batches than this may be what a handoff costs
_FREEZE = "gc.freeze()  # once the dataset is built, before its loader starts"
_UNBIND = "DataLoader(..., worker_init_fn=lambda _: os.sched_setaffinity(0, range(os.cpu_count())))"


@dataclass(frozen=True)
class Cause:
    """One thing that costs the loader time, and what its costs would be after the remedy."""

    kind: CauseKind
    finding: str  # a sentence
    remedy: str  # a sentence
    profile: Profile  # after the remedy
    resources: Resources | None = None  # after the remedy, if it changes them
    where: str | None = None
    code: str | None = None
    remedy_kind: WhatIfKind = "remove_cause"
    stage: str | None = None
    most_gain: float = math.inf  # that removing its share of a batch's time allows


def causes_of(
    trial: Trial,
    profile: Profile,
    resources: Resources,
    breakdown: Breakdown,
    room: Room | None,
    spec: LoaderSpec | None,
) -> Iterator[Cause]:
    """Lists every candidate cause, some of which may cost next to nothing.

    `room` is given where the decoded cache may be advised.
    """
    elsewhere = {stage.part: stage for stage in breakdown.elsewhere}
    if trial.settings.num_workers:
        yield from _unused_workers(trial, profile, resources)
    yield from _sampler(profile, elsewhere.get("sampler"))
    yield from _stages(trial, profile, breakdown, room)
    if stage := elsewhere.get("wrapper"):
        yield _wrapper(trial, profile, stage)
    if trial.settings.num_workers:
        yield from _start_and_stop(trial, profile, elsewhere.get("start"))
        if not is_wrapper_time(trial, profile, breakdown):
            yield _handoff(trial, profile, spec.snapshot_every if spec else None)
    if trial.straggler_rank is not None:
        yield _straggler(trial.straggler_rank, profile)


def is_wrapper_time(trial: Trial, profile: Profile, breakdown: Breakdown) -> bool:
    """Whether most of what looks like receiving a batch was seen to be the loader's own code."""
    stages = (stage for stage in breakdown.elsewhere if stage.part == "wrapper")
    seen_s = sum(stage.seconds_per_sample / stage.share for stage in stages)
    return seen_s * (trial.batch_size or 1) > profile.receive_s / 2 > profile.send_s / 2


def _unused_workers(trial: Trial, profile: Profile, resources: Resources) -> Iterator[Cause]:
    """Finds workers that cannot help: they have no shard to read, or share too few cores."""
    workers = trial.settings.num_workers
    if (active := resources.active_workers) and active < workers:
        yield Cause(
            "idle_workers",
            f"{workers - active} of the {workers} workers are idle, since the stream gives them "
            "little or nothing to read.",
            f"Split the stream into at least {workers} even shards for each rank.",
            profile,
            replace(resources, active_workers=None),
        )
    if (cores := resources.worker_cores) and cores < min(workers, resources.cores):
        yield Cause(
            "affinity",
            f"The {workers} workers are bound to {units.count(round(cores, 1), 'core')} of the "
            f"rank's {resources.cores:.3g}.",
            "Reset the workers' CPU affinity in worker_init_fn, or unset OMP_PROC_BIND and "
            "KMP_AFFINITY.",
            profile,
            replace(resources, worker_cores=None),
            code=_UNBIND,
        )


def _sampler(profile: Profile, stage: Stage | None) -> Iterator[Cause]:
    """Describes the sampler's cost, by whichever of its two kinds an epoch feels more."""
    at = f" at {stage.label}" if stage else ""
    each = f"{units.duration(profile.draw_s)} for each batch"
    start = f"{units.duration(profile.sampler_s)} at each epoch's start"
    yield Cause(
        "sampler",
        f"The sampler{at} holds up the training process: "
        f"{each if profile.draw_s * 100 > profile.sampler_s else start}.",
        f"Have the sampler{at} work out its batches ahead of time.",
        replace(profile, draw_s=0.0, sampler_s=0.0),
        where=stage.where if stage else None,
    )


def _stages(
    trial: Trial, profile: Profile, breakdown: Breakdown, room: Room | None
) -> Iterator[Cause]:
    """Turns the costliest stages of making a batch into causes, each with its remedy."""
    cache = cache_advice(breakdown, room) if room else None
    costs = StageCosts(profile, breakdown)
    groups = defaultdict[object, list[Stage]](list)
    for stage in breakdown.stages:
        # Without a crop the later stages would cost more, which the breakdown cannot show.
        is_needed = stage.name in (OTHER, UNEXPLAINED, COLLATING) or stage.name.endswith("Crop")
        # A job that has a cache decodes only in its first epoch.
        is_cached = stage.name == DECODING and room and room.is_cached
        if not (is_needed or is_cached) and stage not in costs.float_stages:
            groups[_group_of(stage, breakdown)].append(stage)
    ranked = sorted(groups.values(), key=lambda group: -sum(stage.share for stage in group))
    for group in ranked[:_MOST_STAGES]:
        kind, remedy = _stage_remedy(group, trial, profile)
        total = sum(stage.share for stage in group)
        stage = group[0]
        share = units.share(total)
        doing = "spent waiting at" if kind in ("io", "stalls") else "in"
        remedy = remedy.format(f"{stage.label}, {share} of a batch's time")
        removed = 1.0
        uses_cache = bool(kind == "decoding" and cache and cache.saved)
        if kind == "decoding" and cache:
            remedy = cache.change if uses_cache else f"{remedy} {cache.change}"
            removed = cache.saved or removed
        yield Cause(
            kind,
            f"{share} of a batch's time is {doing} {stage.label}.",
            remedy,
            costs.without(dict.fromkeys(group, removed)),
            where=stage.where,
            code=_FREEZE if kind == "gc" else None,
            remedy_kind="decoded_cache" if uses_cache else "remove_cause",
            stage=stage.name,
            # A rare delay also holds up the batches behind it, and so costs more than its share.
            most_gain=math.inf if kind in ("stalls", "gc") else 1 / max(1e-3, 1 - removed * total),
        )
    if not any(stage.waits for group in ranked for stage in group):
        yield Cause(
            "io",
            f"A batch waits {units.duration(profile.typical_wait_s)} for its data.",
            "Use faster storage, such as a local disk, so that no sample waits.",
            profile.without_storage(),
        )


def _group_of(stage: Stage, breakdown: Breakdown) -> object:
    """Returns a key that is equal for the stages that one remedy would remove together.

    Those are a transform, one line, or a function's many cheap lines. A stage on a line of the
    user's has a name such as "sleep in load", and a transform has its class's name.
    """
    _, on_a_line, function = stage.name.rpartition(" in ")
    is_function = on_a_line or "." in function or function[:1].islower()
    if not (stage.where and is_function):
        return stage.name
    if stage.name in (DECODING, READING):
        return stage.name
    line_share = sum(other.share for other in breakdown.stages if other.where == stage.where)
    return (stage.where if line_share >= _SMALL_STAGE else function), stage.waits


def _stage_remedy(group: list[Stage], trial: Trial, profile: Profile) -> tuple[CauseKind, str]:
    """Returns the kind of cause that the stages are, and its remedy with {} for their place."""
    stage = group[0]
    if stage.name == GARBAGE:
        return "gc", "Call gc.freeze() once the dataset is built, to end {}."
    if stage.waits and profile.throttled:
        return "io", "Read fewer bytes, or raise the bandwidth limit that all workers meet at {}."
    if stage.waits and trial.bottleneck == "stalls":
        return "stalls", "Give the rare slow samples a timeout and a retry, at {}."
    if stage.part == "collate":
        return "collate", "Take {}, out of the collate function."
    if stage.waits:
        return "io", "Use local storage or a cache, to end the wait at {}."
    if stage.name == DECODING:
        return "decoding", "Store the images decoded, on several times the disk space, to end {}."
    if stage.name.startswith("Rand") or stage.name == "ColorJitter":  # not to be done beforehand
        return "cpu", "Drop {}, or run it on the device."
    return "cpu", "Take {}, out of the loader: do it once, ahead of time."


def _wrapper(trial: Trial, profile: Profile, stage: Stage) -> Cause:
    """Describes time that a DataLoader subclass spends in the training process."""
    seconds = stage.seconds_per_sample * (trial.batch_size or 1)
    return Cause(
        "wrapper",
        f"The loader's own code at {stage.label} holds up the training process for "
        f"{units.duration(seconds)} a batch.",
        f"Take {stage.label} out of the training process, or out of the loader.",
        replace(profile, receive_s=max(min(profile.receive_s, 5e-4), profile.receive_s - seconds)),
        where=stage.where,
    )


def _start_and_stop(trial: Trial, profile: Profile, first: Stage | None) -> Iterator[Cause]:
    """Describes the cost of starting and stopping the workers in each epoch.

    `first` is the costliest place in a new worker's first batch.
    """
    workers = trial.settings.num_workers
    start_s = workers * profile.fork_s + profile.boot_cpu_s + profile.boot_wait_s
    if first and (first.share <= 0.5 or start_s <= 2 * workers * profile.fork_s):
        first = None  # it is not what makes the start slow
    at = f", mostly at {first.label}" if first else ""
    or_else = f", or run {first.label} once before they start" if first else ""
    yield Cause(
        "start",
        f"The workers take {units.duration(start_s)} to start in each epoch{at}.",
        f"Keep the workers between epochs with persistent_workers=True{or_else}.",
        replace(profile, boot_cpu_s=0.0, boot_wait_s=0.0, fork_s=profile.fork_s if first else 0.0),
        where=first.where if first else None,
    )
    yield Cause(
        "stop",
        f"The workers take {units.duration(workers * profile.stop_s)} to stop after each epoch.",
        "Let workers end at once, with no thread or exit handler to wait for, or keep them with "
        "persistent_workers=True.",
        replace(profile, stop_s=0.0),
    )


def _handoff(trial: Trial, profile: Profile, snapshot_every: int | None) -> Cause:
    """Describes the cost of passing a batch on, and blames its bytes, snapshots or many objects."""
    receive_s = profile.receive_s + profile.receive_busy_s * (trial.loader_load or 0.0)
    if trial.settings.pin_memory:
        receive_s = max(receive_s, profile.pin_s)
    finding = (
        f"Passing a batch of {units.size(round(profile.batch_bytes))} to the training process "
        f"takes {units.duration(profile.send_s)} to send and "
        f"{units.duration(receive_s)} to receive."
    )
    # Copying the bytes explains a real part of the time to send.
    if profile.batch_bytes / _SLOWEST_COPY > profile.send_s / 20:
        remedy = "Send fewer bytes, such as uint8 for float32, and convert them on the device."
        return Cause("handoff", finding, remedy, with_fewer_bytes(profile))
    if snapshot_every and snapshot_every < _OFTEN:
        often = "each batch" if snapshot_every == 1 else f"every {snapshot_every} batches"
        return Cause(
            "snapshot",
            f"The StatefulDataLoader takes a snapshot of its state with {often}. {finding}",
            "Set snapshot_every_n_steps to the number of steps between two checkpoints.",
            with_one_tensor(profile),
        )
    remedy = "Collate into fewer tensors and Python objects, or make the batches larger."
    return Cause("handoff", finding, remedy, with_one_tensor(profile))


def _straggler(rank: int, profile: Profile) -> Cause:
    """Describes a rank whose batches always take longer than the others'."""
    behind_s = float((profile.slower_cpu_s + profile.slower_wait_s).max())
    no_lag = np.zeros_like(profile.slower_cpu_s)
    return Cause(
        "straggler",
        f"Rank {rank}'s batches take {units.duration(behind_s)} longer than the quickest rank's, "
        "and all wait for it.",
        f"Make rank {rank} as quick as the others: check its storage, cores and share of the data.",
        replace(profile, slower_cpu_s=no_lag, slower_wait_s=no_lag),
    )
