"""The inputs of a prediction: what a loader's batches and start cost, and what it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ddp_bench.base.records.trace import Array

_SMALL_HANDOFF_S = 0.0005  # to send or to receive a batch of a few small tensors
_USUAL_QUANTILE = 0.3  # a usual batch's time; below the median, since stalls may be frequent
_SHORTEST_STALL_S = 0.001


@dataclass(frozen=True)
class Resources:
    """The cores, the epoch and the step: what decides a rate besides the loader's own costs."""

    cores: float  # for each rank, on the tightest node
    sharing: int = 1  # ranks that draw on the same cores there
    epoch_batches: int | None = None
    step_s: float = 0.0  # with no loader running
    step_cpu_s: float = 0.0  # the host's work in a step, over all its threads
    device_s: float | None = None  # the device's own work in a step, where that was measured
    full_load_cost: float = 1.0  # CPU time with all cores busy, over that with half of them
    fetch_batches: int = 1  # that the loop fetches together before it steps through them
    active_workers: int | None = None  # that get work, where a stream leaves others idle
    worker_cores: float | None = None  # for each rank, where its workers are bound to fewer


@dataclass(frozen=True)
class Profile:
    """The measured costs of a loader, in seconds for one batch unless said otherwise."""

    workers: int  # the `num_workers` with which it was measured
    # A worker's time to make each batch that was seen, as the quickest rank would have made it.
    cpu_s: Array
    wait_s: Array  # neither running nor waiting for a core, as when it waits for storage
    # The time that each rank takes on top of the quickest one's.
    slower_cpu_s: Array
    slower_wait_s: Array
    queued_s: float = 0.0  # a worker's wait for a core, which is no part of the costs above
    side_cpu_s: float = 0.0  # the CPU time of a worker's other threads
    pool_share: float = 0.0  # the share of a batch's CPU time that is spent in thread pools

    # Handing a batch from a worker to the training process.
    send_s: float = 0.0  # the worker's CPU time, to put it in shared memory and pass it on
    receive_s: float = 0.0  # the training process's time to take it, between two steps
    receive_busy_s: float = 0.0  # added if the worker is busy, since it needs its GIL to answer
    receive_cpu_s: float = 0.0  # the CPU time of taking it
    pin_s: float = 0.0  # the pin thread's CPU time, to receive it and copy it to pinned memory
    batch_bytes: float = 0.0

    # The sampler, which runs in the training process.
    draw_s: float = 0.0  # drawing one batch's indices
    sampler_s: float = 0.0  # starting the sampler, once an epoch

    # Starting and stopping one worker, which happens once an epoch unless the workers persist.
    fork_s: float = 0.0
    boot_cpu_s: float = 0.0
    boot_wait_s: float = 0.0
    stop_s: float = 0.0

    core_load: float = 0.0  # the share of the cores that was busy while it was measured
    drifts: bool = False  # the cost differs between parts of the epoch
    throttled: bool = False  # its long waits come from a limit that all workers share

    @property
    def mean_cpu_s(self) -> float:
        """The CPU time to make a batch, as a mean over the batches and the ranks."""
        return float(self.cpu_s.mean() + self.slower_cpu_s.mean())

    @property
    def typical_wait_s(self) -> float:
        """The median time that a batch waits, as for storage, on the average rank."""
        return float(np.median(self.wait_s) + self.slower_wait_s.mean())

    @property
    def making_s(self) -> float:
        """The time to make a batch on the slowest rank, with a core to itself."""
        slower = (self.slower_cpu_s + self.slower_wait_s).max()
        return float(self.cpu_s.mean() + self.wait_s.mean() + slower + self.send_s)

    @property
    def all_cpu_s(self) -> float:
        """The CPU time that one batch costs, in the worker and the training process together."""
        return self.mean_cpu_s + self.side_cpu_s + self.send_s + self.receive_cpu_s + self.pin_s

    def with_handoff(self) -> "Profile":
        """A copy that has a cost for passing a batch from a worker to the training process.

        A profile that was measured without workers lacks that cost, so it gets that of a few small
        tensors.
        """
        if self.workers:
            return self
        cost_s = _SMALL_HANDOFF_S
        return replace(self, workers=1, send_s=cost_s, receive_s=cost_s, receive_cpu_s=cost_s)

    def without_storage(self) -> "Profile":
        """A copy in which batches wait for nothing but their stalls.

        A worker also seems to wait when another of its threads holds the GIL and has no core. So
        the wait counts as storage only where it is longer than the worker's own wait for a core.
        """
        if self.typical_wait_s <= self.queued_s and not self.throttled:
            return self
        stalls_s = self.wait_s - self.without_stalls().wait_s
        return replace(self, wait_s=stalls_s, slower_wait_s=0 * self.slower_wait_s)

    def without_stalls(self) -> "Profile":
        """A copy with no stalls, which are batches that take over twice the usual time."""
        if self.drifts or self.throttled:
            return self
        usual_cpu = np.quantile(self.cpu_s, _USUAL_QUANTILE)
        usual_wait = np.quantile(self.wait_s, _USUAL_QUANTILE)
        excess = max(usual_cpu + usual_wait, _SHORTEST_STALL_S)
        return replace(
            self,
            cpu_s=np.where(self.cpu_s > usual_cpu + excess, usual_cpu, self.cpu_s),
            wait_s=np.where(self.wait_s > usual_wait + excess, usual_wait, self.wait_s),
        )


def pooled(profiles: Sequence[Profile]) -> Profile:
    """Merges the profiles of several runs. Each cost comes from the runs that could show it."""
    # A run without workers shows no handoff and no start, so it counts only if it is alone.
    main = [profile for profile in profiles if profile.workers] or list(profiles)
    pinned = [profile for profile in main if profile.pin_s]
    unpinned = [profile for profile in main if not profile.pin_s]
    started = [profile for profile in main if profile.fork_s]
    # The runs that each cost is averaged over. Any other cost comes from `main`.
    sources = {
        "pin_s": pinned,
        **dict.fromkeys(("receive_s", "receive_busy_s"), unpinned),
        "receive_cpu_s": pinned,  # or it would count twice in all_cpu_s
        **dict.fromkeys(("fork_s", "boot_cpu_s", "boot_wait_s", "stop_s"), started),
    }
    values: dict[str, Any] = {
        "workers": max(profile.workers for profile in main),
        "cpu_s": np.concatenate([profile.cpu_s for profile in main]),
        "wait_s": np.concatenate([profile.wait_s for profile in profiles]),
        "drifts": any(profile.drifts for profile in profiles),
        "throttled": main[-1].throttled,
    }
    for name in (field.name for field in fields(Profile) if field.name not in values):
        source = sources.get(name) or main
        weights = [len(profile.cpu_s) for profile in source]
        seen = [getattr(profile, name) for profile in source]
        values[name] = np.average(seen, axis=0, weights=weights)
    return Profile(**values)
