"""Samples the job's memory, shared memory and GPU utilization, from outside its processes."""

import contextlib
import time
from collections.abc import Collection

import psutil

from ddp_bench.telemetry.limits import shm_available
from ddp_bench.telemetry.nvml import UtilizationSampler
from ddp_bench.watch.tally import SettingTally

_MEMORY_DUTY = 0.001  # the share of a core that reading PSS may take


class NodeUsage:
    """Create it before the job's workers start, since shared memory is counted from then."""

    def __init__(self) -> None:
        self._shm_before = shm_available()
        self._memory_due = 0.0
        self._nvml: UtilizationSampler | None = None

    def sample(self, active: list[SettingTally], pids: set[int], uuids: Collection[str]) -> None:
        """Adds what the job has used since the last call to the settings in use meanwhile."""
        utilization = self._read_nvml(uuids)
        if not active:
            return
        shm_bytes = self._shm_before - shm_available()
        unweighed = any(tally.pss_bytes is None for tally in active)
        pss_bytes = self._read_pss(pids) if unweighed or time.monotonic() > self._memory_due else 0
        for tally in active:
            tally.pss_bytes = max(tally.pss_bytes or 0, pss_bytes) or None
            if tally.settings.num_workers:
                tally.shm_bytes = max(tally.shm_bytes or 0, shm_bytes)
            if utilization is not None:
                tally.nvml_sum += utilization
                tally.nvml_readings += 1

    def close(self) -> None:
        if self._nvml:
            self._nvml.stop()

    def _read_nvml(self, uuids: Collection[str]) -> float | None:
        utilization = self._nvml.stop() if self._nvml else None
        if uuids:
            self._nvml = UtilizationSampler(sorted(uuids))
            self._nvml.start()
        return utilization

    def _read_pss(self, pids: set[int]) -> int:
        began_s, processes, total = time.process_time(), set(), 0
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                processes |= {rank := psutil.Process(pid), *rank.children(recursive=True)}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        self._memory_due = time.monotonic() + (time.process_time() - began_s) / _MEMORY_DUTY
        return total
