"""Batches in reused memory, beside what a stock DataLoader gives."""

import gc
import multiprocessing
import os
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ddp_bench import adaptive
from ddp_bench.job.tuner.tuner import LiveTuner
from ddp_bench.loader.resizable import buffers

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


class Stream(IterableDataset):
    """It keeps torch's own workers."""

    def __init__(self, *arguments, **settings):
        self.samples = Large(*arguments, **settings)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


@pytest.fixture(params=[Large, Stream])
def data(request):
    return request.param


@pytest.fixture(autouse=True)
def same_settings(monkeypatch, forks):
    monkeypatch.setattr(LiveTuner, "_before_batch", lambda tuner: None)
    monkeypatch.setattr(buffers, "shm_spare", lambda: 2**40)
    monkeypatch.setattr(buffers, "IDLE_S", 60)


def loader(dataset, **settings):
    workers = 1 if isinstance(dataset, Stream) else 2
    return adaptive(DataLoader(dataset, batch_size=2, num_workers=workers, **settings))


def values(kept):
    if isinstance(kept, torch.UntypedStorage):
        kept = torch.empty(0).set_(kept)
    return torch.as_tensor(kept).unique().tolist()


def shared_maps(pid="self"):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/shm/" in line]


def files_used(batches):
    files = set()
    for number, batch in enumerate(batches):
        assert batch.shape == (2, 50_000) and values(batch) == [number]
        files |= {
            line.split()[5] for line in shared_maps() if line.startswith(f"{batch.data_ptr():x}-")
        }
    return len(files)


def overwritten(dataset, keep):
    kept = {number: keep(batch) for number, batch in enumerate(loader(dataset)) if number % 3 == 0}
    return [number for number, each in kept.items() if values(each) != [number]]


@pytest.mark.parametrize("collate", [None, torch.stack], ids=["default", "own"])
def test_a_few_buffers_carry_all_batches(data, collate):
    assert 1 < files_used(loader(data(), collate_fn=collate)) <= BATCHES / 3


def test_a_stream_with_a_memory_limit_keeps_no_buffers():
    limited = adaptive(DataLoader(Stream(), batch_size=2, num_workers=1), max_memory="1GB")
    assert files_used(limited) == BATCHES


def test_a_stream_needs_locks_that_work(monkeypatch):
    monkeypatch.setattr(buffers.fcntl, "flock", lambda file, operation: None)
    assert files_used(loader(Stream())) == BATCHES


def test_an_idle_worker_gives_up_its_buffers(data, monkeypatch):
    def buffers_held():
        family = psutil.Process().children(recursive=True)
        return sum("/torch_" in line for each in family for line in shared_maps(each.pid))

    monkeypatch.setattr(buffers, "IDLE_S", 0.05)
    before, epochs = buffers_held(), loader(data(6), persistent_workers=True)
    for _ in range(2):
        assert files_used(epochs)
        deadline = time.monotonic() + 30
        while buffers_held() > before:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def with_views(samples):
    array = (batch := default_collate(samples)).numpy()
    return torch.from_numpy(array.reshape(-1)[:70_000]), batch, array


def test_a_batch_may_hold_numpy_views_of_itself(data):
    for number, parts in enumerate(loader(data(), collate_fn=with_views)):
        assert [values(part) for part in parts] == [[number]] * 3


def test_sizes_may_vary(data):
    stock = list(DataLoader(data(varies=True), batch_size=2))
    assert all(map(torch.equal, loader(data(varies=True)), stock))


@pytest.mark.parametrize("what", KEEP)
def test_what_the_script_holds_is_never_overwritten(data, what):
    assert overwritten(data(), KEEP[what]) == []


def test_that_test_would_notice(data, monkeypatch):
    monkeypatch.setattr(buffers._Buffer, "state", buffers._State.FREE)
    assert overwritten(data(), KEEP["a view"])


def test_a_script_may_keep_every_batch(data):
    assert [values(batch) for batch in list(loader(data(300)))] == [[n] for n in range(300)]


def test_an_array_stays_valid_after_its_batch_is_put_on_a_queue(data):
    queue, arrays = multiprocessing.get_context("fork").SimpleQueue(), []
    for batch in loader(data()):
        assert batch.is_shared()
        arrays.append(batch.numpy())
        queue.put(batch)
        queue.get()
    assert [values(array) for array in arrays] == [[n] for n in range(BATCHES)]


def test_a_fork_keeps_the_batch_that_it_was_given(data):
    context = multiprocessing.get_context("fork")
    done = context.Event()
    for number, batch in enumerate(loader(data())):
        if number == 5:
            check = lambda held=batch: os._exit(int(done.wait(60) and held.numpy().max() != 5))  # noqa: E731
            (child := context.Process(target=check)).start()
            del check
    done.set()
    child.join()
    assert child.exitcode == 0


def test_no_buffer_is_kept_where_shared_memory_is_short(data, monkeypatch):
    monkeypatch.setattr(buffers, "shm_spare", lambda: 0)
    assert files_used(loader(data())) == BATCHES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "persistent", "count"), [(Large, False, 25), (Large, True, 100), (Stream, True, 100)]
)
def test_many_epochs_leak_nothing(data, persistent, count):
    def held():
        gc.collect()
        family = [me := psutil.Process(), *me.children(recursive=True)]
        maps = sum(len(shared_maps(each.pid)) for each in family)
        return sum(each.num_fds() for each in family), maps

    epochs = loader(data(6), persistent_workers=persistent)
    for epoch in range(count):
        assert [values(batch) for batch in epochs] == [[n] for n in range(6)]
        if epoch == 10:
            before = held()
    assert all(now <= then + 4 for now, then in zip(held(), before, strict=True))
