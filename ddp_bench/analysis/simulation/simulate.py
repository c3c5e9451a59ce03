"""Predicts a loader's rate by simulating its queues.

As in PyTorch, batch i goes to worker i mod W once batch i - W x prefetch has been taken, batches
are taken in order, and a step starts when every rank has its batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddp_bench.analysis.simulation.contention import Contention, contention
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Array

_LANES = 16  # ranks times repeats, which are simulated side by side
_BATCHES = 240  # the fewest batches that are simulated
_BURSTS = 4  # and the fewest from each worker


def predict(profile: Profile, resources: Resources, candidates: Sequence[Settings]) -> Array:
    """For each candidate, the batches a second on each rank, over a whole epoch."""
    return np.asarray(1 / np.maximum(batch_seconds(profile, resources, candidates), 1e-9))


def batch_seconds(profile: Profile, resources: Resources, candidates: Sequence[Settings]) -> Array:
    """For each candidate, an epoch's time over its batches."""
    seconds = np.empty(len(candidates))
    workers = np.array([settings.num_workers for settings in candidates])
    seconds[workers == 0] = _in_process(profile, resources) if 0 in workers else 0.0
    # Candidates are simulated in groups of similar size, since few workers need few batches.
    sizes = np.ceil(np.log(np.maximum(workers * _BURSTS / _BATCHES, 1)) / np.log(4))
    for size in np.unique(sizes[workers > 0]):  # few workers need no long simulation
        places = np.flatnonzero((sizes == size) & (workers > 0))
        group = [candidates[place] for place in places.tolist()]
        seconds[places] = _with_workers(profile, resources, group)
    return seconds


def _draw(profile: Profile, batches: int) -> tuple[Array, Array]:
    """CPU and waiting times by batch, repeat and rank. Every candidate meets the same ones, in
    the proportions that were measured. Costs that drift come in order, so that no queue can
    average them out."""
    random = np.random.default_rng(0)
    ranks = len(profile.slower_cpu_s)
    shape = batches, math.ceil(_LANES / ranks), ranks

    def deal(values: Array) -> Array:
        places = np.linspace(0, len(values), math.prod(shape), endpoint=False).astype(int)
        ordered = np.sort(values)[places]
        return (ordered if profile.drifts else random.permutation(ordered)).reshape(shape)

    return deal(profile.cpu_s) + profile.slower_cpu_s, deal(profile.wait_s) + profile.slower_wait_s


def _in_process(profile: Profile, resources: Resources) -> float:
    """The time for a batch with no workers, where making it and stepping take turns."""
    cpu, wait = _draw(profile, _BATCHES)
    costs = contention(profile, resources, Settings())
    making_s = (cpu * costs.worker_slowdown + wait).max(axis=2).mean()
    start_s = profile.sampler_s / resources.epoch_batches if resources.epoch_batches else 0.0
    collating_s = profile.send_s / 2 if profile.workers else profile.receive_s
    return float(
        making_s + resources.step_s + start_s + collating_s + profile.pin_s + profile.draw_s
    )


def _with_workers(profile: Profile, resources: Resources, candidates: Sequence[Settings]) -> Array:
    """The time for a batch, over a whole epoch, for candidates that all have workers."""
    # More workers get no more out of a limit that they all share.
    most = profile.workers if profile.throttled else resources.active_workers
    if most:
        candidates = [
            c.model_copy(update={"num_workers": min(c.num_workers, most)}) for c in candidates
        ]
    if resources.worker_cores:  # the step has the other cores to itself
        resources = replace(resources, cores=resources.worker_cores, sharing=1, step_cpu_s=0.0)
    length = resources.epoch_batches
    fetched = resources.fetch_batches
    workers = np.array([settings.num_workers for settings in candidates])
    batches = min(length or 10**9, max(_BATCHES, _BURSTS * int(max(workers.max(), fetched))))
    # Persistence changes only the epoch's start, so it needs no simulation of its own.
    keys = [(each.num_workers, each.prefetch_factor, each.pin_memory) for each in candidates]
    distinct = dict(zip(keys, candidates, strict=True))
    columns = {key: column for column, key in enumerate(distinct)}
    costs = [contention(profile, resources, settings) for settings in distinct.values()]
    places = [columns[key] for key in keys]
    ends = _step_ends(profile, list(distinct.values()), costs, batches, fetched)[:, places]

    # The steady time is measured over the last two thirds of the run, in whole bursts.
    unit = np.minimum(workers if fetched == 1 else np.full_like(workers, fetched), batches)
    window = np.maximum(1, 2 * batches // 3 // unit) * unit
    if profile.drifts:
        window = np.full_like(workers, batches)
    floor = np.array([cost.floor_s for cost in costs])[places]
    opened = ends[batches - window, np.arange(len(candidates))]
    steady: Array = np.maximum(floor, (ends[-1] - opened) / window)
    if length is None:
        return steady
    # A whole epoch is its start, the simulated batches, and the rest at the steady time.
    boot = profile.boot_cpu_s * np.maximum(1, workers / resources.cores) + profile.boot_wait_s
    restarts = np.array([not settings.persistent_workers for settings in candidates])
    start = restarts * (workers * (profile.fork_s + profile.stop_s) + boot) + profile.sampler_s
    epoch: Array = start + np.maximum(ends[-1], floor * batches) + (length - batches) * steady
    return epoch / length


def _step_ends(
    profile: Profile,
    candidates: Sequence[Settings],
    costs: Sequence[Contention],
    batches: int,
    fetched: int,
) -> Array:
    """Simulates the queues, and returns when each step ends, by batch and candidate.

    Row 0 is the start of the epoch. The loop takes `fetched` batches at a time, and then steps on
    each. `made` holds when each batch is ready, by batch, candidate, repeat and rank.
    """
    workers = np.array([settings.num_workers for settings in candidates])
    ahead = np.array([settings.queued_batches for settings in candidates])
    if profile.drifts:  # a deep queue would span much of this short epoch, and little of a real one
        ahead = np.minimum(ahead, 2 * workers)
    slowdown = np.array([cost.worker_slowdown for cost in costs])[:, None, None]
    receive_s = np.array([cost.receive_s for cost in costs])[:, None, None]
    step_s = np.array([cost.step_s for cost in costs])[:, None]
    cpu, wait = _draw(profile, batches)
    cpu += profile.send_s
    making_s = slowdown * cpu[:, None] + wait[:, None]
    ahead = np.minimum(ahead, (batches // workers + 2) * workers)
    each = np.arange(len(candidates))
    made = np.zeros((batches + ahead.max() + 1, *making_s.shape[1:]))
    for column, (count, asked) in enumerate(zip(workers, ahead, strict=True)):  # the first queue
        first_s = making_s[np.arange(asked) % batches, column].reshape(-1, count, *cpu.shape[1:])
        made[1 : asked + 1, column] = first_s.cumsum(axis=0).reshape(-1, *cpu.shape[1:])

    # By batch, rows of these flat views: the one that taking it asks for, and the one before that
    # in its worker's queue.
    all_made, all_making_s = (array.reshape(-1, *cpu.shape[1:]) for array in (made, making_s))
    numbers = np.arange(batches + 1)[:, None] + ahead
    new = numbers * len(each) + each
    last = (numbers - workers) * len(each) + each
    new_cost = (numbers - 1) % batches * len(each) + each

    busy_s = np.where(receive_s > 0, profile.receive_busy_s, 0.0)
    done = np.zeros(made[: batches + 1].shape[:3])
    for at in range(1, batches + 1):
        ready = np.maximum(made[at], done[at - 1, :, :, None])
        # Receiving takes longer from a worker, for as long as it is making the rest of its queue.
        idle_at = all_made.take(last[at], 0)
        taken = np.minimum(ready + busy_s, np.maximum(ready, idle_at)) + receive_s
        all_made[new[at]] = np.maximum(idle_at, taken) + all_making_s.take(new_cost[at], 0)
        steps = 0 if at % fetched and at < batches else (at - 1) % fetched + 1
        done[at] = taken.max(axis=2) + steps * step_s
    return np.asarray(done.mean(axis=2))
