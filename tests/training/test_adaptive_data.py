"""The data stays the same, whatever is switched and whatever fails. The tests make the switches."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from ddp_bench.schema.settings import Settings
from ddp_bench.training.adaptive import maker, pool
from ddp_bench.training.adaptive.control import LoaderControl
from ddp_bench.training.adaptive.iterator import AdaptiveIterator
from ddp_bench.training.costs import BatchCosts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


class Augmented(Dataset):
    def __init__(self, length=48, bad=None, padding=0):
        self.length, self.bad, self.padding = length, bad, padding

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError(f"sample {index} is broken")
        draws = torch.rand(()).item(), random.random(), np.random.normal()
        return index, torch.tensor(draws), bytes(self.padding)


class Switched:
    """A loader whose settings the test assigns."""

    def __init__(self, loader):
        self.control, self.kept, self.failures = LoaderControl(loader, BatchCosts()), None, []
        self.control.on_failure = lambda failed, problem: self.failures.append(problem)
        self.control.poll_check(wait=True)

    def __iter__(self):
        if self.kept:
            self.kept.restart()
        iterator = self.kept or AdaptiveIterator(self.control)
        self.kept = iterator if self.control.given.persistent_workers else None
        return iterator

    def switch(self, workers, prefetch=2):
        self.control.settings = Settings.of(
            workers, prefetch, self.control.given.persistent_workers
        )


def take(iterator, seen, draws):
    try:
        batch = next(iterator)
    except KeyError as error:
        seen.append("is broken" in str(error))
    else:
        seen.append(batch[0].tolist())
        draws.append(batch[1].tolist())


def train(loader, sampler, script_seed, meddle=lambda: None):
    """Three epochs, with breaks, second iterators and caught errors. Returns the indices with the
    script's own random numbers, and the augmentations."""
    script, seen, draws = random.Random(script_seed), [], []
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    for epoch in range(3):
        sampler and sampler.set_epoch(epoch)
        iterator = iter(loader)
        seen.append(len(iterator))
        with contextlib.suppress(StopIteration):
            for _ in range(script.choice([3, 9, 11, 99, 99])):
                meddle()
                take(iterator, seen, draws)
                seen.append((torch.rand(()).item(), random.random(), np.random.normal()))
                if script.random() < 0.04:
                    take(iter(loader), seen, draws)
    return seen, draws


@pytest.mark.parametrize("seed", range(6))
def test_random_switches_breaks_and_deaths_change_nothing(seed):
    choose = random.Random(seed)
    workers = seed % 3
    persistent, order = workers and choose.random() < 0.5, seed % 4
    dataset = Augmented(
        choose.choice([46, 48]), choose.choice([None, 7]), choose.choice([0, 10**5])
    )
    sampler = DistributedSampler(dataset, 1, 0) if order == 0 else None

    def build(count):
        generator = torch.Generator().manual_seed(1) if order >= 2 else None
        arguments = {"shuffle": not sampler, "sampler": sampler, "generator": generator}
        settings = Settings.of(count, 2, persistent)
        return DataLoader(dataset, 4, drop_last=order == 3, **arguments, **settings)

    def meddled(kills):
        loader = Switched(build(workers))

        def meddle():
            nonlocal kills
            if choose.random() < 0.25:
                loader.switch(choose.randint(min(workers, 1), 3), choose.choice([1, 2, 5]))
            children = set(multiprocessing.active_children()) - others
            if kills and children and choose.random() < 0.1:
                kills -= 1
                os.kill(choose.choice(sorted(child.pid for child in children)), signal.SIGKILL)

        try:
            return train(loader, sampler, seed, meddle)
        finally:
            loader.control.close()

    others = set(multiprocessing.active_children())
    (seen, draws), (seen_again, draws_again) = meddled(kills=2), meddled(kills=0)
    dataset.padding = 0  # torch takes 5 s to end a worker that is writing a large batch
    assert seen == seen_again == train(build(workers or 1), sampler, seed)[0]
    assert draws == draws_again
    assert len({str(batch) for batch in draws}) == len(draws)


def indices_and_padding(samples):
    return torch.tensor([sample[0] for sample in samples]), [sample[2] for sample in samples]


def usage():
    gc.collect()
    process = psutil.Process()
    counts = len(process.children()), process.num_fds(), threading.active_count()
    return counts, process.memory_info().rss


def test_500_switches_leak_nothing():
    def switch_often(count):
        dataset = Augmented(10**5, padding=10**5)
        loader = Switched(DataLoader(dataset, 2, num_workers=1, collate_fn=indices_and_padding))
        for number, batch in zip(range(count), loader, strict=False):
            assert batch[0].tolist() == [2 * number, 2 * number + 1]
            loader.switch(1 + number % 10 // 5, 1 + number % 2)
            children.append(len(multiprocessing.active_children()))
        assert not loader.failures

    children = []
    switch_often(30)
    counts, memory = usage()
    switch_often(500)
    assert all(now <= before for now, before in zip(usage()[0], counts, strict=True))
    assert usage()[1] < memory + 20 * 2**20  # one batch of each switch would be 100 MB
    assert max(children) < 30


class FailsInAddedWorkers(Augmented):
    def __init__(self, how, own):
        super().__init__()
        self.how, self.own = how, own
        self.armed = multiprocessing.RawValue("b")  # so that the check sees nothing wrong

    def __getitem__(self, index):
        if self.armed.value and (info := get_worker_info()) and info.id >= self.own:
            if self.how == "hang":
                time.sleep(600)
            if self.how == "exit":
                os._exit(1)
            raise OSError("no licence for another reader")
        return super().__getitem__(index)


@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize("how", ["hang", "exit", "raise"])
def test_it_goes_back_when_new_workers_fail(how, own, monkeypatch):
    monkeypatch.setattr(pool, "HANG_S", 0.5)
    monkeypatch.setattr(pool, "_HANG_BATCHES", 0)
    dataset = FailsInAddedWorkers(how, own)
    loader, seen = Switched(DataLoader(dataset, 2, num_workers=own)), []
    dataset.armed.value = 1
    for number, batch in enumerate(loader):
        seen += batch[0].tolist()
        if number == 2:
            loader.switch(3)
        time.sleep(0.05 * (number > 2 and not loader.failures))
    loader.control.close()
    assert seen == list(range(48))
    assert loader.failures and loader.control.settings == loader.control.given


def test_it_goes_back_when_no_process_can_be_started(monkeypatch):
    loader = Switched(DataLoader(Augmented(), 2))

    def refuse():
        raise BlockingIOError("Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    loader.switch(2)
    assert [index for batch in loader for index in batch[0].tolist()] == list(range(48))
    assert "temporarily unavailable" in loader.failures[0]


class Crashes(Augmented):
    def __getitem__(self, index):
        return os._exit(1) if index == 40 else super().__getitem__(index)


def test_a_sample_that_kills_the_users_own_workers_still_ends_the_job():
    loader = Switched(DataLoader(Crashes(1000), 4, num_workers=1))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)


class Scaled(Dataset):
    def __init__(self):
        self.scales = {"by": [1]}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.scales["by"][0], os.getpid()


def test_workers_are_kept_between_epochs_only_while_the_dataset_is_unchanged():
    dataset = Scaled()
    loader = Switched(DataLoader(dataset, 12, num_workers=1))
    (first,), (second,) = loader, loader
    dataset.scales["by"].insert(0, 2)
    (third,) = loader
    assert first[1][0] == second[1][0] != third[1][0]
    assert third[0].tolist() == [2] * 12


def test_workers_are_kept_until_the_script_does_assign_to_the_dataset():
    dataset = Scaled()
    loader = Switched(DataLoader(dataset, 12, num_workers=1))
    (first,), (second,) = loader, loader
    dataset.scales = {"by": [2]}
    (third,) = loader
    assert loader.control.check.facts.mutator
    assert first[1][0] == second[1][0] != third[1][0]
    assert third[0].tolist() == [2] * 12


def test_no_worker_is_added_that_would_see_another_dataset_than_the_others():
    dataset = Scaled()
    loader, scales = Switched(DataLoader(dataset, 1, num_workers=1)), []
    for scale, _ in loader:
        scales.append(scale.item())
        dataset.scales["by"][0] = 2
        loader.switch(3)
    assert scales == [1] * 12
    assert len({pid.item() for _, pid in loader}) == 3  # a new epoch starts them all afresh
    loader.control.close()


class Continues:
    """A batch sampler that goes on where the last epoch stopped."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield [self.position]


class Gambles:
    def __iter__(self):
        return ([random.randrange(48)] for _ in range(20))


@pytest.mark.parametrize(
    ("batches", "effect"),
    [(Continues(), "state"), (Gambles(), "random"), ([[0], [1], [2], [3]], None)],
)
def test_a_sampler_that_would_notice_a_deeper_queue_is_found(batches, effect):
    loader = Switched(DataLoader(Augmented(), batch_sampler=batches))
    next(iterator := iter(loader))
    found = loader.control.sampler_effect
    assert effect in found if effect else found is None
    del iterator


def test_pinning_begins_in_mid_epoch_and_off_the_training_thread(monkeypatch):
    pinners = []

    def pin(batch):  # stands in for the copy, which needs a GPU
        pinners.append(threading.current_thread())
        return [*batch, "pinned"]

    monkeypatch.setattr(maker, "pin_function", lambda: pin)
    loader, pinned = Switched(DataLoader(Augmented(), 4, num_workers=1)), []
    for batch in loader:
        pinned.append(batch[-1] == "pinned")
        loader.control.settings = Settings.of(1, pin=True)
    loader.control.close()
    assert not pinned[0] and all(pinned[3:])
    assert threading.main_thread() not in pinners
