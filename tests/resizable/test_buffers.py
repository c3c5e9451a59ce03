"""Batches in reused memory, beside what a stock DataLoader gives."""

import gc
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from ddp_bench import adaptive
from ddp_bench.live.tuner import LiveTuner
from ddp_bench.resizable import buffers

BATCHES = 40
KEEP = {
    "the batch": lambda batch: batch,
    "a view": lambda batch: batch[1:, ::2],
    "an array": lambda batch: batch.numpy()[0],
    "its storage": lambda batch: batch.untyped_storage(),
}


class Large(Dataset):
    def __init__(self, batches=BATCHES, varies=False):
        self.batches, self.varies = batches, varies

    def __len__(self):
        return 2 * self.batches

    def __getitem__(self, index):
        return torch.full((50_000 * (1 + self.varies * (index // 2 % 3)),), float(index // 2))


@pytest.fixture(autouse=True)
def same_settings(monkeypatch, forks):
    monkeypatch.setattr(LiveTuner, "_before_batch", lambda tuner: None)
    monkeypatch.setattr(buffers, "_shm_has_room", lambda size=0: True)
    monkeypatch.setattr("ddp_bench.resizable.worker_loop._IDLE_S", 60)


def loader(data=None, **settings):
    return adaptive(DataLoader(data or Large(), batch_size=2, num_workers=1, **settings))


def values(kept):
    if isinstance(kept, torch.UntypedStorage):
        kept = torch.empty(0).set_(kept)
    return torch.as_tensor(kept).unique().tolist()


def shared_maps(pid="self"):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/shm/" in line]


def overwritten(keep):
    kept = {number: keep(batch) for number, batch in enumerate(loader()) if number % 3 == 0}
    return [number for number, each in kept.items() if values(each) != [number]]


@pytest.mark.parametrize("collate", [None, torch.stack], ids=["default", "own"])
def test_a_few_buffers_carry_all_batches(collate):
    files = set()
    for number, batch in enumerate(loader(collate_fn=collate)):
        assert batch.shape == (2, 50_000) and values(batch) == [number]
        files |= {
            line.split()[5] for line in shared_maps() if line.startswith(f"{batch.data_ptr():x}-")
        }
    assert 1 < len(files) <= 5


def test_sizes_may_vary():
    stock = list(DataLoader(Large(varies=True), batch_size=2))
    assert all(map(torch.equal, loader(Large(varies=True)), stock))


@pytest.mark.parametrize("what", KEEP)
def test_what_the_script_holds_is_never_overwritten(what):
    assert overwritten(KEEP[what]) == []


def test_that_test_would_notice(monkeypatch):
    monkeypatch.setattr(buffers, "weakref", SimpleNamespace(ref=lambda view: lambda: None))
    assert overwritten(KEEP["a view"])


def test_a_script_may_keep_every_batch():
    assert [values(batch) for batch in list(loader(Large(300)))] == [[n] for n in range(300)]


def test_a_fork_keeps_the_batch_that_it_was_given():
    context = multiprocessing.get_context("fork")
    done = context.Event()
    for number, batch in enumerate(loader()):
        if number == 5:
            check = lambda held=batch: os._exit(int(done.wait(60) and held.numpy().max() != 5))  # noqa: E731
            (child := context.Process(target=check)).start()
            del check
    done.set()
    child.join()
    assert child.exitcode == 0


def test_no_buffer_is_kept_where_shared_memory_is_short(monkeypatch):
    monkeypatch.setattr(buffers, "_shm_has_room", lambda size=0: False)
    assert all(batch.is_shared() for batch in loader(Large(6)))


@pytest.mark.slow
@pytest.mark.parametrize(("persistent", "count"), [(False, 25), (True, 100)])
def test_many_epochs_leak_nothing(persistent, count):
    def held():
        gc.collect()
        family = [me := psutil.Process(), *me.children(recursive=True)]
        maps = sum(len(shared_maps(each.pid)) for each in family)
        return sum(each.num_fds() for each in family), maps

    epochs = loader(Large(6), persistent_workers=persistent)
    for epoch in range(count):
        assert [values(batch) for batch in epochs] == [[n] for n in range(6)]
        if epoch == 10:
            before = held()
    assert all(now <= then + 4 for now, then in zip(held(), before, strict=True))
