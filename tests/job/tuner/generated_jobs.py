"""Small training jobs, made from a table, that note all that a script can see of its loader."""

import contextlib
import copy
import gc
import io
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils import data

DRAW = {"torch": lambda: torch.rand(()).item(), "random": random.random, "numpy": np.random.normal}
SEED = {"torch": torch.manual_seed, "random": random.seed, "numpy": np.random.seed}
OFFSET = 0  # a global that the dataset reads, and the script may set


@dataclass(frozen=True)
class Job:
    seed: int = 0
    workers: int = 2
    prefetch: int = 2
    persistent: bool = False
    start_method: str = "fork"
    long_epochs: bool = True  # or else they count as too short for a template
    sampler: str = "random"
    drop_last: bool = False
    dataset: str = "plain"
    draws: tuple[str, ...] = tuple(DRAW)  # the global generators that the dataset uses
    bad_sample: int | None = None
    large: bool = False
    collate: str = "default"
    init: str | None = None
    thread: bool = False
    reseeds: bool = False  # before each epoch, to the same state
    edit: str | None = None
    edits_in_epoch: bool = False
    signal: str | None = None
    other_rank_differs_in: str | None = None
    decodes: bool = False  # images, which an edit of the dataset changes

    @property
    def keeps_torchs_iterator(self):
        return self.workers < 2 or self.dataset in ("stream", "generator")

    @property
    def depends_on_its_worker(self):
        stateful = self.dataset in ("counts", "asks worker") or self.collate == "counts"
        return stateful or self.init == "stores seed"


def pairwise_jobs(**factors):
    """Jobs among which each two values of any two factors meet at least once."""
    ordered = dict(sorted(factors.items(), key=lambda factor: -len(factor[1])))
    uncovered = {
        pair
        for one, other in itertools.combinations(ordered, 2)
        for pair in itertools.product(
            [(one, value) for value in ordered[one]], [(other, value) for value in ordered[other]]
        )
    }
    jobs = []
    while uncovered:
        # Begin with a pair that is still missing, and add the values that cover most others.
        row = dict(min(uncovered, key=lambda pair: (list(ordered).index(pair[0][0]), repr(pair))))
        for name in [name for name in ordered if name not in row]:
            row[name] = max(
                ordered[name][len(jobs) % 2 :] + ordered[name],
                key=lambda value: sum(
                    ((name, value), item) in uncovered or (item, (name, value)) in uncovered
                    for item in row.items()
                ),
            )
        uncovered -= set(itertools.permutations(row.items(), 2))
        jobs.append(Job(seed=len(jobs), **row))
    return jobs


class Samples(data.Dataset):
    def __init__(self, job):
        self.job, self.level, self.nested, self.tensor = job, 0, {"by": [0]}, torch.zeros(2)
        self.reads, self.noted, self.worker_seed = 0, [], 0
        self.opened_in = None
        self.records = [{"seen": 0} for _ in range(len(self))]
        self.rng = np.random.default_rng(0) if job.dataset == "generator" else None

    def __len__(self):
        return 46

    def __getitem__(self, index):
        job, index = self.job, int(index)
        if index == job.bad_sample:
            raise KeyError(f"sample {index} is broken")
        if job.dataset == "counts":
            self.reads += 1
        if job.dataset == "notes rarely" and index == 30:
            self.noted.append(index)
        if job.dataset == "reopens" and self.opened_in != os.getpid():
            self.opened_in = os.getpid()
        info = data.get_worker_info() if job.dataset == "asks worker" else None
        settings = self.level, self.nested["by"][0], int(self.tensor[1]), OFFSET
        state = self.reads, self.worker_seed, (self.rng and int(self.rng.integers(99))) or 0
        sample = {
            "values": torch.tensor([index, *settings, *state, info.id if info else -1]),
            "pixels": torch.full((70_000 if job.large else 3,), index, dtype=torch.float32),
            "draws": torch.tensor([DRAW[name]() for name in job.draws], dtype=torch.float64),
        }
        if job.decodes:
            sample["pixels"][-1] = decoded(index % 23 + 23 * self.level)
        return sample | {"record": self.records[index]} if job.collate == "records" else sample


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return map(self.samples.__getitem__, range(first, len(self.samples), step))


def decoded(shade):
    Image.new("L", (8, 8), shade % 256).save(file := io.BytesIO(), "PNG")
    image = Image.open(file)
    image.putpixel((0, 0), (image.getpixel((0, 0)) + 1) % 256)  # it is the dataset's own to change
    return image.getpixel((0, 0))


class Collate:
    def __init__(self, kind, batched):
        self.kind, self.batched, self.scale, self.calls = kind, batched, 1, 0

    def __call__(self, samples):
        samples = samples if self.batched else [samples]
        records = [sample.pop("record") for sample in samples if "record" in sample]
        if self.kind == "counts":
            self.calls += 1
        return data.default_collate(samples) | {
            "scale": self.scale + self.calls // 5,
            "records": records,
        }


def constant(worker):
    np.random.seed(worker)
    random.seed(worker)


def by_seed(worker):
    np.random.seed(torch.initial_seed() % 2**32)


def stores_seed(worker):
    info = data.get_worker_info()
    info.dataset.worker_seed = info.seed % 1000


class LoggedBatches:
    """A batch sampler that notes the step at which each batch is drawn."""

    def __init__(self, kind, script):
        self.kind, self.script, self.position = kind, script, 0

    def __iter__(self):
        self.script.seen.append(("iter", self.script.steps))
        return (self._next() for _ in (itertools.count() if self.kind == "endless" else range(9)))

    def _next(self):
        self.position += 1
        self.script.seen.append(("drew", self.script.steps))
        first = {"endless": self.position, "hardest": self.script.steps}.get(self.kind)
        first = self.script.gambler.randrange(46) if first is None else first
        return [first % 46, (3 * first + 1) % 46]


class Interrupted(TimeoutError):
    """An OSError, which is what a careless `except` is most likely to catch."""


class Script:
    """Runs a job. `seen` must be the same with any loader; `draws` are the dataset's."""

    def __init__(self, job, wrap, folder, other_rank=False):
        self.job, self.seen, self.steps, self.kept = job, [], 0, []
        self.draws, self.handled = defaultdict(list), folder / "handled"
        self.choose, self.gambler = random.Random(job.seed), random.Random(1)
        self.seeds = {name: int(other_rank and name == job.other_rank_differs_in) for name in SEED}
        self.dataset, self.sampler = Samples(job), None
        self.batched = job.sampler != "unbatched" or job.dataset == "stream"
        self.collate = Collate(job.collate, self.batched)
        self.handled.write_text("")
        before = resources()
        with self._as_a_fresh_script(), ThreadPoolExecutor(1) as self.thread:
            self.loader = wrap(self._build()) if wrap else self._build()
            for epoch in range(3):
                self._epoch(epoch, before)
            self.seen.append(("kept", [self._contents(batch) for batch in self.kept]))
            self.seen.append(
                ("dataset", *copy.deepcopy((self.dataset.noted, self.dataset.records)))
            )
            self.seen.append(("shared", [batch["pixels"].is_shared() for batch in self.kept]))
            self.seen.append(("handled in", set(self.handled.read_text().split())))
            # Torch's own shutdown may drop the exception.
            if job.signal == "raises" and wrap and not job.keeps_torchs_iterator:
                assert self._is_interrupted()
                # A pipe that the standard library had only just opened is then lost.
                before = before[0] + 2, *before[1:]
        del self.loader, self.kept, self.dataset, self.sampler
        is_ours = wrap and not job.keeps_torchs_iterator  # after an error, torch's own may leak
        self.left = leftovers(before) if is_ours else None

    @contextlib.contextmanager
    def _as_a_fresh_script(self):
        global OFFSET
        method, rank = multiprocessing.get_start_method(allow_none=True), os.getpid()

        def note(number, frame):
            with self.handled.open("a") as file:
                file.write("rank " if os.getpid() == rank else "worker ")

        def interrupt(number, frame):
            raise Interrupted

        handlers = {signal.SIGUSR1: note, signal.SIGUSR2: interrupt}
        previous = {number: signal.signal(number, handlers[number]) for number in handlers}
        multiprocessing.set_start_method(self.job.start_method, force=True)
        self._seed()
        try:
            yield
        finally:
            OFFSET = 0
            multiprocessing.set_start_method(method, force=True)
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _seed(self):
        for name, seed in SEED.items():
            seed(self.seeds[name])

    def _build(self):
        job, dataset, generator = self.job, self.dataset, torch.Generator().manual_seed(5)
        self.sampler = {
            "random": data.RandomSampler(dataset),
            "weighted": data.WeightedRandomSampler([1.0] * 46, 40),
            "subset": data.SubsetRandomSampler(range(40)),
            "distributed": data.DistributedSampler(dataset, 1, 0),
            "own generator": data.RandomSampler(dataset, generator=generator),
            "replacement": data.RandomSampler(dataset, True, 70, generator),
        }.get(job.sampler)
        order = {"batch_size": 4, "sampler": self.sampler, "drop_last": job.drop_last}
        if job.dataset == "stream":
            dataset, order = Stream(dataset), {"batch_size": 4, "drop_last": job.drop_last}
        elif job.sampler in ("endless", "hardest", "gambles"):
            order = {"batch_sampler": LoggedBatches(job.sampler, self)}
        elif job.sampler == "unbatched":
            order = {"batch_size": None, "sampler": range(12, 24)}
        plain = job.collate == "default" and self.batched
        inits = {"constant": constant, "by seed": by_seed, "stores seed": stores_seed}
        return data.DataLoader(
            dataset,
            collate_fn=None if plain else self.collate,
            worker_init_fn=inits.get(job.init),
            num_workers=job.workers,
            prefetch_factor=job.prefetch if job.workers else None,
            persistent_workers=job.persistent and job.workers > 0,
            **order,
        )

    def _epoch(self, epoch, before):
        job, choose = self.job, self.choose
        if job.reseeds:
            self._seed()
        if job.sampler == "distributed":
            self.sampler.set_epoch(epoch)
        iterator = iter(self.loader)
        for _ in range(choose.choice([3, 9, 11, 20]) if epoch else 20):
            if not self._take(iterator, epoch):
                if not job.persistent:
                    self.seen.append(("after the epoch", workers_beyond(before)))
                break
            self.steps += 1
            self.seen.append([draw() for draw in DRAW.values()])  # the script's own draws
            chance = choose.random()
            if chance < 0.1 and job.edits_in_epoch:
                self._edit()
            elif chance > 0.96 and epoch:
                self._take(iter(self.loader), "peek")
            elif 0.5 < chance < 0.6 and job.signal == "handled":
                signal.raise_signal(signal.SIGUSR1)
        del iterator
        self._edit()

    def _take(self, iterator, epoch):
        try:
            batch = (
                self.thread.submit(next, iterator).result() if self.job.thread else next(iterator)
            )
        except StopIteration:
            return False
        except KeyError as error:
            self.seen.append(("raised", "is broken" in str(error)))
            return True
        self.seen.append(self._contents(batch))
        if self.job.seed % 2 or len(self.seen) % 4 == 0:  # the others' memory can be reused
            self.kept.append(batch)
        for record in batch.get("records", ()):
            record["seen"] += 1
        for place, name in enumerate(self.job.draws):
            self.draws[name, epoch] += batch["draws"][:, place].tolist()
        return True

    def _contents(self, batch):
        records = [record["seen"] for record in batch.get("records", ())]
        return (
            batch["values"].tolist(),
            batch["pixels"][:, -1].tolist(),
            batch.get("scale"),
            records,
        )

    def _edit(self):
        global OFFSET
        match self.job.edit:
            case "attribute":
                self.dataset.level += 1
            case "nested":
                self.dataset.nested["by"][0] += 1
            case "tensor" if self.job.start_method == "fork":  # or workers see it at any moment
                self.dataset.tensor += 1
            case "global":
                OFFSET += 1
            case "collate":
                self.collate.scale += 1
            case "batch size" if isinstance(self.loader.batch_sampler, data.BatchSampler):
                self.loader.batch_sampler.batch_size = 3 + self.steps % 3

    def _is_interrupted(self):
        """Whether a handler's exception reaches the script, wherever in the loader it is raised."""
        seen, arguments = self.seen, (threading.get_ident(), signal.SIGUSR2)
        timer = threading.Timer(self.choose.random() * 0.1, signal.pthread_kill, arguments)
        self.seen, deadline = [], time.monotonic() + 20
        try:
            timer.start()
            while time.monotonic() < deadline:
                with contextlib.suppress(KeyError):
                    list(itertools.islice(self.loader, 8))
        except Interrupted:
            return True
        finally:
            self.seen = seen
            timer.join()
        return False


def descendants():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def resources():
    return psutil.Process().num_fds(), threading.active_count(), set(descendants())


def workers_beyond(before):
    """Those of iterators that an exception's traceback holds end only with a collection."""
    if set(descendants()) - before[2]:
        gc.collect()
    return len(set(descendants()) - before[2])


def leftovers(before):
    for _ in range(300):  # a worker may be given 5 s to finish its batch
        descriptors, threads, processes = resources()
        left = max(0, descriptors - before[0]), max(0, threads - before[1]), processes - before[2]
        if not any(left):
            break
        gc.collect()
        multiprocessing.active_children()  # it keeps an ended process's pipes until it next looks
        time.sleep(0.05)
    return left


def equal_streams(script, other_rank):
    """Which of the dataset's random streams are equal: between ranks, and between epochs."""
    found = {}
    for name in script.job.draws:
        ours, theirs = (
            [each.draws[name, epoch][:1] for epoch in range(3)] for each in (script, other_rank)
        )
        if all(ours + theirs):
            found[name] = [
                a == b for a, b in (*zip(ours, theirs, strict=True), *itertools.pairwise(ours))
            ]
    return found
