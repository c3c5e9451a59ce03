"""Measures one job on one GPU with a plain loop, which shares no code with the package, and asks
`sweep` and `autotune` about the same job. Prints the figures as JSON.

Usage: python -m bench.gpu_check.measure JOB FOLDER
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from functools import partial

import pynvml
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ddp_bench
from bench.gpu_check.jobs import JOBS, REHEARSAL, training_step
from bench.gpu_check.verdicts import setting_key
from ddp_bench.telemetry.limits import usable_cores

WINDOW_S, SWEEP_S, AUTOTUNE_S = (0.1, 60, 30) if REHEARSAL else (3.0, 80, 40)
PASSES = 1 if REHEARSAL else 2


@contextlib.contextmanager
def nvml_readings(device):
    """Collects NVML's utilization, 0 to 1. The list stays empty where NVML has none."""
    readings, done = [], threading.Event()

    def read():
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            done.wait(1.0)  # the driver's figure looks back as far as that
            while not done.wait(0.1):
                readings.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)

    if device.type == "cuda":
        threading.Thread(target=read, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


def steady_pass(batches, step, device, burst=1, warm_up=3):
    """Times whole bursts of batches, after the first queue's worth and far from the epoch's end."""

    def now():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    for batch in itertools.islice(batches, warm_up):
        step(batch)
    samples, began = 0, now()
    with nvml_readings(device) as readings:
        while time.perf_counter() - began < WINDOW_S:
            for batch in itertools.islice(batches, burst):
                step(batch)
                samples += len(batch[1])
        seconds = now() - began
    return {"rate": samples / seconds, "nvml": statistics.mean(readings) if readings else None}


def axes(name):
    """The small grid: around the core count, where the workers begin to slow the step."""
    cores, pin = min(32, int(usable_cores())), not REHEARSAL
    if REHEARSAL:
        return {"num_workers": [1], "prefetch_factor": [2], "pin_memory": [pin]}
    counts = (cores // 2, cores - 2, cores) if name == "photos" else (2, cores // 2, cores - 2)
    return {
        "num_workers": sorted({max(1, count) for count in counts}),
        "prefetch_factor": [2, 4] if name == "photos" else [2],
        "pin_memory": [pin],
    }


def sweep(name, out):
    """With our own step. It comes first, while this process leaves the GPU free."""
    job, dataset = JOBS[name], f"bench.gpu_check.jobs:{name}"
    flags = {"model": job.model, "batch_size": job.batch_size, "gpus": 1, **axes(name)}
    run = ddp_bench.sweep(
        dataset=dataset, persistent_workers=True, budget=SWEEP_S, out=out, **flags
    )
    return run.model_dump(mode="json")


def measure(name, run):
    job, grid = JOBS[name], axes(name)
    device = torch.device("cpu" if REHEARSAL else "cuda:0")
    dataset, (step, state) = job.dataset(), training_step(job.model, device)
    loader = partial(DataLoader, dataset, job.batch_size)
    replayed = itertools.repeat(next(iter(loader(pin_memory=not REHEARSAL))))
    ceilings = [steady_pass(replayed, step, device, warm_up=10)]
    tuned = ddp_bench.autotune(loader(), step=step, restore=state, budget=AUTOTUNE_S, cache=False)

    candidates = [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]
    if run:  # with its pick, and without what this machine has too little memory for
        ran = [
            each for each in run["trials"] if each["status"] == "ok" and each["role"] == "candidate"
        ]
        candidates = [each["settings"] for each in (*ran, *run["recommendations"])]
    plain = {setting_key(each): {"settings": each, "passes": []} for each in [*candidates, tuned]}
    for turn in range(PASSES):
        for entry in list(plain.values())[:: -1 if turn % 2 else 1]:  # so that drift favours none
            workers, prefetch, _ = setting_key(entry["settings"])
            batches = iter(loader(**entry["settings"]))
            warm_up = max(3, workers * ((prefetch or 0) + 1))
            entry["passes"].append(steady_pass(batches, step, device, max(1, workers), warm_up))
            del batches
    ceilings.append(steady_pass(replayed, step, device))
    return {
        "sweep": run,
        "autotune": {"settings": tuned, "rate": tuned.report.recommendations[0].samples_per_s},
        "ceiling": [each["rate"] for each in ceilings],
        "plain": list(plain.values()),
    }


def main(name, out):
    torch.set_num_threads(1)  # as in the sweep's ranks
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    run = sweep(name, out) if name == "photos" else None
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if REHEARSAL else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        print(json.dumps(measure(name, run)))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
