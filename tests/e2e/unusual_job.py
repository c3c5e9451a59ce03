"""An unmodified script that uses its loaders as some libraries do."""

import itertools
import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch.utils.data import DataLoader

multiprocessing.set_start_method("fork")


class Slow:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.03)
        return index, multiprocessing.current_process().pid


class Repeats:
    def __init__(self, sampler):
        self.sampler, self.drawn = sampler, 0

    def __iter__(self):
        for indices in itertools.chain.from_iterable(itertools.repeat(self.sampler)):
            self.drawn += 1
            yield indices


class Endless(DataLoader):
    """Keeps one iterator for all epochs and ends its workers itself, as Ultralytics' does."""

    def __init__(self, dataset):
        super().__init__(dataset, num_workers=2, prefetch_factor=2)
        object.__setattr__(self, "batch_sampler", Repeats(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        for _ in range(len(self.dataset)):
            yield next(self.iterator)

    def close(self):
        for worker in self.iterator._workers:
            if worker.is_alive():
                worker.terminate()
        self.iterator._shutdown_workers()


def endless():
    loader, indices, pids, ahead = Endless(Slow()), [], set(), set()
    while len(pids) < 4 and len(indices) < 2000:
        for index, pid in loader:
            indices.append(int(index))
            pids.add(int(pid))
            ahead.add(loader.batch_sampler.drawn - len(indices))
            time.sleep(0.002)
    loader.close()
    return {
        "in_order": indices == list(range(20)) * (len(indices) // 20),
        "drawn_ahead": sorted(ahead),
        "left_running": len(psutil.Process().children(recursive=True)),
    }


def a_thread_for_each_epoch():
    loader = DataLoader(range(80), batch_size=8)
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            yield len(thread.submit(list, loader).result())
        time.sleep(0.05)


def descriptors_for_loaders():
    before = psutil.Process().num_fds()
    for length in range(300):
        list(DataLoader(list(range(length + 1)), batch_size=512))
    return psutil.Process().num_fds() - before


def saves(tensor: torch.Tensor):
    torch.save(tensor, "never.pt")


seen = {
    "endless": endless(),
    "threads": list(a_thread_for_each_epoch()),
    "descriptors for 300 loaders": descriptors_for_loaders(),
    "scripted": not hasattr(torch.jit, "script") or bool(torch.jit.script(saves).graph),
}
print(json.dumps(seen))
