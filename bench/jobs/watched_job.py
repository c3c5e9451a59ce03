"""Training loops of several kinds that keep their own account of their rate and their wait.

    python bench/jobs/watched_job.py KIND SECONDS RESULT.json [SETTINGS_AS_JSON ...]

It knows nothing of ddp_bench. It trains for SECONDS, and two epochs at least, at each setting
given, or else at its own.
"""

import itertools
import json
import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

BATCH, EPOCH = 8, 64
RANK = int(os.environ.get("RANK", 0))

# Seconds for a batch of CPU and of storage, the step's length, and the script's own workers.
KINDS = {
    "plain": (0.0, 0.03, 0.01, 1),
    "no workers": (0.006, 0.01, 0.012, 0),
    "accumulation windows": (0.001, 0.03, 0.01, 2),
    "validation between epochs": (0.001, 0.024, 0.01, 1),
    "checkpoints": (0.001, 0.024, 0.01, 1),
    "wrapper": (0.001, 0.024, 0.012, 1),
    "endless iterator": (0.001, 0.04, 0.01, 2),
    "stream": (0.001, 0.03, 0.01, 1),
    "busy step": (0.02, 0.0, 0.012, 4),
    "slow rank": (0.0, 0.04 if RANK else 0.008, 0.01, 2),
}


def work(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Samples(Dataset):
    def __init__(self, batches, cpu_s, storage_s):
        self.batches, self.cpu_s, self.storage_s = batches, cpu_s, storage_s

    def __len__(self):
        return self.batches * BATCH

    def __getitem__(self, index):
        work(self.cpu_s / BATCH)
        time.sleep(self.storage_s / BATCH)
        return torch.full((16,), float(index))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[index] for index in range(first, len(self.samples), stride))


class ReadAhead:
    """Holds the next batch ready, as the wrappers that prefetch to a GPU do."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch, _ in itertools.pairwise(itertools.chain(self.loader, [None])):
            yield batch


def train(kind, seconds, settings):
    cpu_s, storage_s, step_s, _ = KINDS[kind]
    samples = Samples(EPOCH, cpu_s, storage_s)
    data = Stream(samples) if kind == "stream" else samples
    loader = DataLoader(data, BATCH, shuffle=kind != "stream", **settings)
    validation = DataLoader(Samples(10, 0.0, 0.02), BATCH)
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    source = ReadAhead(loader) if kind == "wrapper" else loader
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    window = 4 if kind == "accumulation windows" else 1

    def epoch():
        seen, wait_s, paused_s, began = 0, 0.0, 0.0, time.perf_counter()
        batches = itertools.islice(endless, EPOCH) if kind == "endless iterator" else iter(source)
        asked = began
        for number in itertools.count():
            fetched = list(itertools.islice(batches, window))
            wait_s += time.perf_counter() - asked
            if not fetched:
                break
            for batch in fetched:
                model(batch).sum().backward()
                (work if kind == "busy step" else time.sleep)(step_s)
                seen += len(batch)
            optimizer.step()
            if kind == "checkpoints" and number == EPOCH // 2:
                pause_began = time.perf_counter()
                time.sleep(0.3)
                paused_s += time.perf_counter() - pause_began
            asked = time.perf_counter()
        return seen, time.perf_counter() - began - paused_s, wait_s

    epochs, done = [], torch.zeros(1)
    while not done.item():
        epochs.append(epoch())
        if kind == "validation between epochs":
            with torch.no_grad():
                for batch in validation:
                    model(batch)
        done += len(epochs) > 1 and sum(epoch_s for _, epoch_s, _ in epochs) > seconds
        if dist.is_initialized():
            dist.all_reduce(done)

    def figures(epochs):
        seen, total_s, wait_s = map(sum, zip(*epochs, strict=True))
        return seen / total_s, wait_s / total_s

    mine = torch.tensor([*figures(epochs), figures(epochs[1:])[0]])
    if dist.is_initialized():
        dist.all_reduce(mine)
        mine[1] /= dist.get_world_size()
    return dict(zip(("samples_per_s", "data_wait", "later_epochs"), mine.tolist(), strict=True))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    kind, seconds, path, *grid = sys.argv[1:]
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    tried = list(map(json.loads, grid)) or [{"num_workers": KINDS[kind][3]}]
    results = [train(kind, float(seconds), settings) for settings in tried]
    if RANK == 0:
        with open(path, "w") as file:
            json.dump(results, file)
    if dist.is_initialized():
        dist.destroy_process_group()
