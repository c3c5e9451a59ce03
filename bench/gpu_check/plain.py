"""The plain loop that the package is held against. It shares no code with the package.

As a script it prints a line of JSON for each setting:
python -m bench.gpu_check.plain JOB SECONDS SETTINGS_AS_JSON...
"""

import contextlib
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import threading
import time

import psutil
import pynvml
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from bench.gpu_check.jobs import JOBS, REHEARSAL, training_step

WINDOW_S = 0.1 if REHEARSAL else 3.0
SLOW_BATCHES = 5  # that a new worker is given to warm up
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")


@contextlib.contextmanager
def only_rank():
    torch.set_num_threads(1)  # as in the sweep's ranks
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if REHEARSAL else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@contextlib.contextmanager
def nvml_readings():
    """Collects NVML's utilization, 0 to 1. The list stays empty where NVML has none."""
    readings, done = [], threading.Event()

    def read():
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            uuid = f"GPU-{torch.cuda.get_device_properties(DEVICE).uuid}"
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            done.wait(1.0)  # the driver's figure looks back as far as that
            while not done.wait(0.1):
                readings.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)

    if DEVICE.type == "cuda":
        threading.Thread(target=read, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


def steady_pass(batches, step, burst=1, warm_up=3, least_s=WINDOW_S, keep_bursts=False):
    """Times whole bursts of batches, after the first queue's worth and far from the epoch's end."""

    def now():
        if DEVICE.type == "cuda":
            torch.cuda.synchronize(DEVICE)
        return time.perf_counter()

    def take_burst(timed):
        """The workers' CPU time is for one batch, and includes what they made ahead."""
        began, cpu_s, samples = time.perf_counter(), workers_cpu_s(), 0
        for batch in itertools.islice(batches, burst):
            step(batch)
            samples += len(batch[1])
        rate, cpu_s = samples / (time.perf_counter() - began), workers_cpu_s() - cpu_s
        bursts.append({"rate": rate, "cpu_s": cpu_s / burst, "timed": timed})
        return samples

    def workers_cpu_s():
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    workers, bursts = psutil.Process().children(recursive=True) if keep_bursts else [], []
    for _ in range(math.ceil(warm_up / burst)):
        take_burst(timed=False)
    samples, began = 0, now()
    with nvml_readings() as readings:
        while time.perf_counter() - began < least_s:
            samples += take_burst(timed=True)
        seconds = now() - began
    figures = {"rate": samples / seconds, "nvml": statistics.mean(readings) if readings else None}
    return figures | ({"bursts": bursts} if keep_bursts else {})


def queue_then_pass(batches, step, settings, least_s=WINDOW_S, keep_bursts=False):
    workers, prefetch = settings["num_workers"], settings.get("prefetch_factor") or 0
    warm_up = max(3, workers * max(prefetch + 1, SLOW_BATCHES))
    return steady_pass(batches, step, max(1, workers), warm_up, least_s, keep_bursts)


def main(name, seconds, *grid):
    job = JOBS[name]
    with only_rank():
        dataset, (step, _) = job.dataset(), training_step(job.model, DEVICE)
        for settings in map(json.loads, grid):
            batches = iter(DataLoader(dataset, job.batch_size, **settings))
            figures = queue_then_pass(batches, step, settings, float(seconds), keep_bursts=True)
            print(json.dumps({"settings": settings, "passes": [figures]}), flush=True)
            del batches


if __name__ == "__main__":
    main(*sys.argv[1:])
