"""Samples the job's memory, shared memory and GPU utilization, from outside its processes."""

import time
from collections.abc import Collection

import psutil

from ddp_bench.base.records.history import MemoryPoint
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.limits import shm_available
from ddp_bench.base.telemetry.nvml import UtilizationSampler
from ddp_bench.base.telemetry.usage import host_cpu_s, other_load_warning, process_tree_cpu_s
from ddp_bench.job.collector.loader_record import LoaderRecord

_MEMORY_DUTY = 0.001  # the share of a core that reading PSS may take
_NEW_PEAK = 1.04  # RSS is cheap to read, and PSS is read out of turn when that is so much higher
_MOST_POINTS = 400  # on the plot of memory; beyond that, neighbours are merged
_LEAST_LOAD_S = 1.5  # the shortest time over which the load of other programs is measured


class NodeUsage:
    """What the job uses on this node.

    Create it before the job's workers start, since shared memory is counted from then.
    """

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._shm_before = shm_available()
        self._memory_due = 0.0
        self._weighed_rss = 0  # the highest RSS at which PSS was read
        self._load_due = 0.0
        self._first_load: tuple[float, float] | None = None  # a time, and the others' CPU time then
        self._nvml: UtilizationSampler | None = None
        self.memory: list[MemoryPoint] = []

    def sample(self, active: list[LoaderRecord], pids: set[int], uuids: Collection[str]) -> None:
        """Adds what the job has used since the last call to the settings in use meanwhile."""
        utilization = self._read_nvml(uuids)
        if not active:
            return
        shm_bytes = self._shm_before - shm_available()
        tallies = [each.current for each in active]
        rss_bytes = _rss(pids.union(*(record.worker_pids for record in active)))
        due = time.monotonic() > self._memory_due or rss_bytes > _NEW_PEAK * self._weighed_rss
        pss_bytes = 0
        if due or any(tally.pss_bytes is None for tally in tallies):
            self._weighed_rss = max(self._weighed_rss, rss_bytes)
            pss_bytes = self._read_pss(pids, active)
        self._note_other_load(active)
        for tally in tallies:
            tally.pss_bytes = max(tally.pss_bytes or 0, pss_bytes) or None
            if tally.settings.num_workers:
                tally.shm_bytes = max(tally.shm_bytes or 0, shm_bytes)
            if utilization is not None:
                tally.nvml_sum += utilization
                tally.nvml_readings += 1

    def close(self) -> None:
        if self._nvml:
            self._nvml.stop()

    def _note_other_load(self, active: list[LoaderRecord]) -> None:
        """Compares the CPU time of the whole machine with that of this command and its job."""
        if time.monotonic() < self._load_due:
            return
        began_s = time.process_time()
        now = time.monotonic()
        others_s = host_cpu_s() - process_tree_cpu_s()
        self._first_load = self._first_load or (now, others_s)
        first_at, first_s = self._first_load
        if now > first_at + _LEAST_LOAD_S:
            cores = (others_s - first_s) / (now - first_at)
            for record in active:
                record.other_load = other_load_warning(cores, record.first_facts.spec.place)
        pause_s = (time.process_time() - began_s) / _MEMORY_DUTY
        self._load_due = now + max(_LEAST_LOAD_S, min(pause_s, now - first_at))

    def _read_nvml(self, uuids: Collection[str]) -> float | None:
        """Returns the GPUs' utilization since the last call, and begins the next reading."""
        utilization = self._nvml.stop() if self._nvml else None
        if uuids:
            self._nvml = UtilizationSampler(sorted(uuids))
            self._nvml.start()
        return utilization

    def _read_pss(self, pids: set[int], active: list[LoaderRecord]) -> int:
        """Reads the memory of the ranks and all their children, and plans the next reading."""
        began_s = time.process_time()
        processes = set()
        readings = {}
        for pid in pids:
            with suppress(psutil.Error):
                rank = psutil.Process(pid)
                processes |= {rank, *rank.children(recursive=True)}
        for process in processes:
            with suppress(psutil.Error):
                readings[process.pid] = process.memory_full_info()
        now = time.monotonic()
        total = sum(reading.pss for reading in readings.values())
        for record in active:
            record.worker_pids &= readings.keys()
            record.memory_growth.add(now, {pid: readings[pid].uss for pid in record.worker_pids})
        if len(self.memory) >= _MOST_POINTS:
            pairs = zip(self.memory[::2], self.memory[1::2], strict=True)
            self.memory = [max(pair, key=lambda point: point.pss_bytes) for pair in pairs]
        if total:
            self.memory.append(MemoryPoint(at_s=round(now - self._origin, 2), pss_bytes=total))
        self._memory_due = now + (time.process_time() - began_s) / _MEMORY_DUTY
        return total


def _rss(pids: set[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total
