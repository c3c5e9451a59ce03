"""How workers, the step and the pin thread slow each other down on shared cores."""

from dataclasses import dataclass

import numpy as np

from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings

# A step with no core of its own shares one with a worker for much of the time. On an H100 and an
# H200 its host work then took 1.5 to 2 times as long.
_SHARED_CORE_SLOWDOWN = 1.5
_NEEDS_A_CORE = 0.25  # the host's share of a step, from which it counts as a whole thread


@dataclass(frozen=True)
class Contention:
    """The costs of one batch at one setting."""

    worker_slowdown: float  # a factor on the CPU time of making it
    step_s: float
    receive_s: float  # in the training thread, between two steps
    floor_s: float  # what the cores and the pin thread allow, however deep the queue
    crowding: float  # 0: the step has a core to itself; 1: workers have taken them all


def contention(profile: Profile, resources: Resources, settings: Settings) -> Contention:
    """Works out a batch's costs at one setting, given how busy that setting keeps the cores."""
    workers = settings.num_workers
    step_s = resources.step_s
    pinned = settings.pin_memory and profile.pin_s > 0 and workers > 0
    host_share = resources.step_cpu_s / step_s if step_s else 0.0
    worker_cores = _worker_cores(profile, resources, max(workers, 1))
    # Without workers, the loader and the step take turns on one core.
    busy_cores = worker_cores + host_share if workers else max(worker_cores, host_share)
    load = busy_cores / resources.cores
    hyperthreading = cpu_cost(load, resources) / cpu_cost(profile.core_load, resources)

    # The rank needs a core for its step, and another for its pin thread.
    threads = max(host_share, min(1.0, host_share / _NEEDS_A_CORE)) + (1 if pinned else 0)
    lacking = (worker_cores + threads - resources.cores) * resources.sharing
    crowding = min(1.0, max(0.0, lacking)) if workers and host_share else 0.0
    step_cost = cpu_cost(load, resources) / cpu_cost(host_share / resources.cores, resources)
    slowdown = max(step_cost, 1 + crowding * (_SHARED_CORE_SLOWDOWN - 1))
    host_s = min(resources.step_cpu_s, step_s)
    # A GPU works while the host launches, so a slower host shows only once it is the longer part.
    overlapped_s = 0.0 if resources.device_s is None else step_s - host_s
    cpu_s = profile.all_cpu_s * hyperthreading + resources.step_cpu_s * step_cost
    return Contention(
        worker_slowdown=hyperthreading * _queueing(profile, resources, max(workers, 1)),
        step_s=step_s + max(0.0, host_s * (slowdown - 1) - overlapped_s),
        # Unpinned, the training thread receives the batch itself, and the copy blocks it.
        receive_s=profile.draw_s + (0.0 if pinned else max(profile.receive_s, profile.pin_s)),
        floor_s=max(cpu_s / resources.cores, profile.pin_s),
        crowding=crowding,
    )


def cpu_cost(load: float, resources: Resources) -> float:
    """The factor on CPU time when a share `load` of the cores is busy. Past a half, hyperthreads
    begin to share physical cores."""
    return 1 + (resources.full_load_cost - 1) * min(1.0, max(0.0, 2 * load - 1))


def _worker_cores(profile: Profile, resources: Resources, workers: int) -> float:
    """The cores that the workers keep busy. They rest once they are ahead of the step."""
    cpu_s = profile.mean_cpu_s + profile.send_s + profile.side_cpu_s
    return cpu_s / max(profile.making_s / workers, resources.step_s, 1e-9)


def _queueing(profile: Profile, resources: Resources, workers: int) -> float:
    """How much longer CPU work takes for want of a free core: the machine-repairman queue."""
    cpu_s = profile.mean_cpu_s + profile.send_s
    wait_s = float(profile.wait_s.mean() + profile.slower_wait_s.mean())
    jobs = min(workers, resources.epoch_batches or workers) * resources.sharing
    cores = resources.cores * resources.sharing
    if jobs <= cores or cpu_s <= 0:
        return 1.0
    # For each number of workers that want a core at once, find its chance. The slowdown is the mean
    # number that want one, over the mean number that have one.
    wanting = np.arange(1, jobs + 1)
    running = np.minimum(wanting, cores)
    odds = np.cumsum(np.log((jobs - wanting + 1) * cpu_s / (running * max(wait_s, 1e-9))))
    chances = np.exp(odds - odds.max())
    return float((chances * wanting).sum() / (chances * running).sum())
