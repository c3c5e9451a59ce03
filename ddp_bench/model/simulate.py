"""Predicts a loader's rate by simulating its queues.

As in PyTorch, batch i goes to worker i mod W once batch i - W x prefetch has been taken, batches
are taken in order, and a step starts when every rank has its batch.
"""

import math
from collections.abc import Sequence

import numpy as np

from ddp_bench.schema.profile import Profile, Resources
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Array

_LANES = 16  # ranks times repeats, simulated side by side
_BATCHES = 240  # at least
_BURSTS = 6  # at least


def predict(profile: Profile, resources: Resources, candidates: Sequence[Settings]) -> Array:
    """Batches a second."""
    return np.asarray(1 / np.maximum(batch_seconds(profile, resources, candidates), 1e-9))


def batch_seconds(profile: Profile, resources: Resources, candidates: Sequence[Settings]) -> Array:
    """For each candidate, an epoch's time over its batches."""
    seconds = np.empty(len(candidates))
    workers = np.array([one.num_workers for one in candidates])
    seconds[workers == 0] = _in_process(profile, resources) if 0 in workers else 0.0
    sizes = np.ceil(np.log(np.maximum(workers * _BURSTS / _BATCHES, 1)) / np.log(4))
    for size in np.unique(sizes[workers > 0]):  # few workers need no long simulation
        places = np.flatnonzero((sizes == size) & (workers > 0))
        seconds[places] = _with_workers(
            profile, resources, [candidates[at] for at in places.tolist()]
        )
    return seconds


def _draw(profile: Profile, batches: int) -> tuple[Array, Array]:
    """CPU and waiting times by batch, repeat and rank. Every candidate meets the same ones, in
    the proportions that were measured."""
    random, ranks = np.random.default_rng(0), len(profile.slower_cpu_s)
    shape = batches, math.ceil(_LANES / ranks), ranks

    def deal(values: Array) -> Array:
        places = np.linspace(0, len(values), math.prod(shape), endpoint=False).astype(int)
        return random.permutation(np.sort(values)[places]).reshape(shape)

    return deal(profile.cpu_s) + profile.slower_cpu_s, deal(profile.wait_s) + profile.slower_wait_s


def _stretch(profile: Profile, resources: Resources, workers: int) -> float:
    """How much longer CPU work takes for want of a free core: the machine-repairman queue."""
    cpu_s = profile.mean_cpu_s + profile.send_s
    wait_s = float(profile.wait_s.mean() + profile.slower_wait_s.mean())
    jobs, cores = workers * resources.sharing, resources.cores * resources.sharing
    if jobs <= cores or cpu_s <= 0:
        return 1.0
    wanting = np.arange(1, jobs + 1)
    running = np.minimum(wanting, cores)
    odds = np.cumsum(np.log((jobs - wanting + 1) * cpu_s / (running * max(wait_s, 1e-9))))
    chances = np.exp(odds - odds.max())
    return float((chances * wanting).sum() / (chances * running).sum())


def _in_process(profile: Profile, resources: Resources) -> float:
    cpu, wait = _draw(profile, _BATCHES)
    making = (cpu * _stretch(profile, resources, 1) + wait).max(axis=2).mean()
    start = profile.sampler_s / resources.epoch_batches if resources.epoch_batches else 0.0
    handling = profile.send_s / 2 if profile.workers else profile.receive_s  # collating, at least
    return float(making + resources.step_s + start + handling)


def _with_workers(profile: Profile, resources: Resources, candidates: Sequence[Settings]) -> Array:
    length = resources.epoch_batches
    workers = np.array([one.num_workers for one in candidates])
    ahead = np.array([one.queued_batches for one in candidates])
    starts = np.array([not one.persistent_workers for one in candidates])
    batches = min(length or 10**9, max(_BATCHES, _BURSTS * int(workers.max())))
    stretches = {count: _stretch(profile, resources, min(count, batches)) for count in set(workers)}
    stretch = np.array([stretches[count] for count in workers])
    boot = profile.boot_cpu_s * np.maximum(1, workers / resources.cores) + profile.boot_wait_s
    cpu, wait = _draw(profile, batches)
    cpu += profile.send_s

    usual = (stretch * np.median(cpu) + np.median(wait))[:, None, None]
    between = (ahead // workers - 2)[:, None, None] * usual  # a worker's queue, but for its last

    # Row 0 stands for all that came before the first batch.
    made, taken = np.zeros((2, batches + 1, len(candidates), *cpu.shape[1:]))
    done, each = np.zeros(made.shape[:3]), np.arange(len(candidates))
    for at in range(1, batches + 1):
        free = made[np.maximum(at - workers, 0), each]
        asked = taken[np.maximum(at - ahead, 0), each]
        made[at] = np.maximum(free, asked) + stretch[:, None, None] * cpu[at - 1] + wait[at - 1]
        ready = np.maximum(made[at], done[at - 1, :, :, None])
        last_begins = np.maximum(taken[np.maximum(at - workers, 0), each], made[at] + between)
        busy = (ready < last_begins + usual) & (between >= 0)
        taken[at] = ready + profile.receive_s + busy * profile.receive_busy_s
        done[at] = taken[at].max(axis=2) + resources.step_s

    ends = done.mean(axis=2)
    window = np.maximum(1, 2 * batches // 3 // workers) * np.minimum(workers, batches)
    floor = (profile.all_cpu_s + resources.step_cpu_s) / resources.cores
    steady: Array = np.maximum(floor, (ends[-1] - ends[batches - window, each]) / window)
    if length is None:
        return steady
    start = starts * (workers * (profile.fork_s + profile.stop_s) + boot) + profile.sampler_s
    epoch: Array = start + np.maximum(ends[-1], floor * batches) + (length - batches) * steady
    return epoch / length
