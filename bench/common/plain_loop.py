"""The judge: a plain PyTorch loop over whole epochs. It shares no code with ddp_bench."""

import itertools
import math
import multiprocessing
import os
import tempfile
import time
import warnings
import zlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

_BLOCK = bytes(2**15)
_WARM_UP = 5  # batches, for each process that lasts from one epoch to the next


class _Sampler(DistributedSampler):
    limit = None

    def __iter__(self):
        return itertools.islice(super().__iter__(), self.limit)


def slowest(value):
    if dist.get_world_size() == 1:
        return value
    shared = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def ddp_step(step_s):
    """A step that trains a tiny DDP model, and sleeps for the rest of `step_s`. That is what an
    emulated step is. It takes some CPU time, and its imports make the process slower to fork."""
    ranks = dist.get_world_size()
    model = DistributedDataParallel(torch.nn.Linear(ranks, 1, bias=False, dtype=torch.float64))

    def step(batch):
        starts = torch.zeros(ranks, dtype=torch.float64)  # the averaged gradient has every rank's
        starts[dist.get_rank()] = time.monotonic() * ranks
        model(starts).backward()
        now, model.module.weight.grad = float(model.module.weight.grad.max()), None
        time.sleep(max(0.0, now + step_s - time.monotonic()))
        return now

    return step


def host_step(step_s, host_s):
    """A step that computes for `host_s`, all-reduces, and sleeps for the rest of `step_s`. Like
    the launch of a kernel, its computing releases the GIL."""

    def step(batch):
        ends = time.thread_time() + host_s
        while time.thread_time() < ends:
            zlib.crc32(_BLOCK)
        now = slowest(time.monotonic())
        if step_s > host_s:
            time.sleep(max(0.0, now + step_s - host_s - time.monotonic()))
        return now

    return step


def epochs(dataset, batch_size, step_s, settings, count=1, give_up_s=None, host_s=0.0, ddp=False):
    """The seconds that each of `count` epochs takes, after a short first one. An epoch past
    `give_up_s` counts as endless."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sampler = _Sampler(dataset)
    loader = DataLoader(dataset, batch_size, sampler=sampler, **settings)
    if loader.persistent_workers or not loader.num_workers:
        sampler.limit = batch_size * max(1, loader.num_workers) * _WARM_UP
        list(loader)
    sampler.limit, seconds, step = None, [], step_s and host_step(step_s, host_s)
    step = ddp_step(step_s) if ddp else step
    for _ in range(count):
        sampler.set_epoch(int(slowest(time.monotonic_ns() % 10**6)))
        began = slowest(time.monotonic())  # the ranks share a clock
        for batch in loader:
            if step and step(batch) - began > (give_up_s or math.inf):
                return [math.inf]
        seconds.append(slowest(time.monotonic() - began))
    return seconds


def on_ranks(ranks, function, *arguments):
    """Rank 0's result of `function(*arguments)`, run on so many ranks set up as under torchrun."""
    context = multiprocessing.get_context("spawn")
    answer = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        shared = ranks, folder, answer, function, arguments
        job = torch.multiprocessing.spawn(_rank, shared, nprocs=ranks, join=False)
        while answer.empty() and not job.join(0.5):
            pass
        result = answer.get()
        while not job.join():
            pass
    return result


def _rank(rank, ranks, folder, answer, function, arguments):
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    result = function(*arguments)
    if not rank:
        answer.put(result)
    dist.destroy_process_group()
