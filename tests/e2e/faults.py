"""Pipelines that go wrong, for the ranks to import."""

import ctypes
import hashlib
import itertools
import multiprocessing
import os
import pickle
import resource
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

IMPORTED_BY = os.getpid()


class Picklable:
    """A lambda or a local function, for workers that start by forkserver, as on Python 3.14."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)

    def __reduce__(self):
        return _unpickled, (cloudpickle.dumps(self.function),)


def _unpickled(function):
    return Picklable(pickle.loads(function))


class Items(Dataset):
    def __init__(self, samples=64, read=lambda index: None):
        self.samples, self.read = samples, Picklable(read)

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        self.read(index)
        return torch.tensor(index)


def workers():
    return info.num_workers if (info := get_worker_info()) else 0


def small():
    print("a factory may print")
    return Items(read=lambda index: time.sleep(0.001))


def _by_workers(on_last_rank, index):
    """On the last rank, each count of workers meets a fault of its own."""
    if not on_last_rank:
        return
    if workers() == 2:
        raise OSError("the disk is gone")
    if workers() == 3:
        ctypes.string_at(0)
    if workers() == 4:
        time.sleep(3600)
    if workers() == 5:
        os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)


def faulty():
    return Items(read=partial(_by_workers, dist.get_rank() == dist.get_world_size() - 1))


def _exhaust(index):
    if workers() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if workers() == 2:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if workers() == 3:
        resource.setrlimit(resource.RLIMIT_NOFILE, (8, 8))
        os.pipe()


def exhausted():
    return Items(read=_exhaust)


def disconnected():
    def read(index):
        if workers() == 2:
            raise ConnectionResetError(104, "Connection reset by peer")

    return Items(read=read)


def broken():
    return Items(read=lambda index: {}["label"])


def uneven():
    return DataLoader(Items(16 + 8 * dist.get_rank()), batch_size=4)


def empty():
    return Items(0)


def too_small():
    return DataLoader(Items(3), batch_size=8, drop_last=True)


def unpicklable():
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    return DataLoader(Items(), batch_size=8, collate_fn=lambda batch: batch, **spawned)


def _imported_before_the_fork(index):
    assert not workers() or os.getppid() == IMPORTED_BY, "the worker imported this for itself"
    if workers() == 2:
        time.sleep(3600)
    if workers() == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def served():
    if notes := os.environ.get("SEMAPHORE"):
        served.lock = multiprocessing.get_context("forkserver").Lock()
        Path(notes).write_text(served.lock._semlock.name)
    context = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    return DataLoader(Items(read=_imported_before_the_fork), batch_size=8, **context)


def slow_first_read():
    def read(index):
        if not (mark := Path(os.environ["MARKS"], str(index))).exists():
            time.sleep(0.01)
            mark.touch()
        time.sleep(0.001)

    return Items(160, read)


class Stream(IterableDataset):
    def __init__(self, samples, sharded=True):
        self.samples, self.sharded = samples, sharded

    def __iter__(self):
        info = get_worker_info() if self.sharded else None
        first, stride = (info.id, info.num_workers) if info else (0, 1)
        for index in itertools.islice(itertools.count(), first, self.samples, stride):
            time.sleep(0.001)
            yield index


def endless():
    return Stream(None)


def unsharded():
    return Stream(50, sharded=False)


def dropping():
    return DataLoader(Stream(44), batch_size=8, drop_last=True)


def stream():
    return Stream(50)


@dataclass
class Batch:
    tokens: list
    labels: torch.Tensor


def _ragged(items):
    return Batch([[0] * (1 + int(item)) for item in items], torch.stack(items))


def ragged():
    return DataLoader(Items(50), batch_sampler=[range(7), range(7, 50)], collate_fn=_ragged)


def unbatched():
    batches = [{"x": torch.zeros(5, 3), "y": torch.zeros(5)}] * 10
    return DataLoader(batches, batch_size=None)


def watched():
    """Whenever a worker starts, notes its rank's descriptors, children, memory and mappings."""

    def note(worker):
        import psutil

        rank = psutil.Process(multiprocessing.parent_process().pid)
        usage = (
            rank.num_fds(),
            len(rank.children(recursive=True)),
            rank.memory_info().rss,
            Path(f"/proc/{rank.pid}/maps").read_text().count("/dev/shm/"),
            rank.pid,
            os.getpid(),
        )
        with open(os.environ["NOTES"], "a") as notes:
            print(*usage, file=notes)

    return DataLoader(Items(8), batch_size=4, worker_init_fn=Picklable(note))


def greedy():
    """A lone worker takes 64 MB of shared memory."""

    def read(index):
        if workers() == 1:
            with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as hoard:
                hoard.write(bytes(2**26))
                time.sleep(60)

    return Items(read=read)


def meddling():
    """Its workers bind themselves to a core, and work in a thread pool."""

    def read(index):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(hashlib.sha256, [bytes(4 * 2**20)] * 2))

    def bind(worker):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    return DataLoader(Items(32, read), batch_size=4, worker_init_fn=Picklable(bind))


class Lazy(Items):
    file = None

    def __getitem__(self, index):
        self.file = self.file or open(__file__, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1)[0]

    def __del__(self):
        if self.file:
            self.file.close()
