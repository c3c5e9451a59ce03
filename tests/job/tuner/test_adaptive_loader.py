"""`adaptive` as a script uses it. The datasets sleep, so that workers always pay."""

import copy
import functools
import itertools
import os
import pickle
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from ddp_bench import adaptive
from ddp_bench.base.errors import UserError
from ddp_bench.loader.hooks.recorder import worker_id

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("forks"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Slow(Dataset):
    def __init__(self, length=40, wait_s=0.03):
        self.length, self.wait_s = length, wait_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        return index, self.value(index), os.getpid()

    def value(self, index):
        return torch.rand(()).item()


def epoch(loader, step=lambda number: time.sleep(0.003)):
    """The indices, the values, and the processes that made them."""
    rows = []
    for number, batch in enumerate(loader):
        rows += zip(*(column.tolist() for column in batch), strict=True)
        step(number)
    indices, values, pids = zip(*rows, strict=True)
    return indices, values, set(pids)


def test_a_starved_loader_gets_more_workers_and_the_draws_do_not_depend_on_that(caplog):
    def run(max_memory=None):
        torch.manual_seed(0)
        loader = DataLoader(Slow(80), shuffle=True, num_workers=2)
        assert adaptive(loader, max_memory) is loader
        assert type(loader) is DataLoader and len(loader) == 80
        assert loader.collate_fn is default_collate
        return epoch(loader), loader.tuning_report

    (indices, values, pids), report = run()
    assert len(pids) > 2
    assert report.changes[0].settings.num_workers > 2 and report.recommended.num_workers > 2
    assert caplog.text.count(": now num_workers") == len(report.changes)
    assert "test_adaptive_loader.py:" in caplog.messages[0]
    (*same, pids), _ = run(max_memory=1)
    assert same == [indices, values] and len(pids) == 2


class Hungry(Slow):
    def value(self, index):
        return float(np.ones(50 * 2**20, np.uint8)[0])  # it is freed again at once


def test_max_memory_counts_each_worker_at_its_peak():
    loader = adaptive(DataLoader(Hungry(60, wait_s=0.1), num_workers=2), max_memory="300MiB")
    epoch(loader)
    assert 2 < max(change.settings.num_workers for change in loader.tuning_report.changes) < 6


class OwnsGenerator(Slow):
    def __init__(self):
        super().__init__(12)
        self.rng = np.random.default_rng(0)

    def value(self, index):
        return self.rng.random()


class SharesFile(Slow):
    def __init__(self):
        super().__init__(12)
        self.file = open(__file__, "rb", buffering=0)  # noqa: SIM115

    def value(self, index):
        return os.pread(self.file.fileno(), 1, index)[0]


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id if info else 0, 24, 2):
            time.sleep(0.02)
            yield index, torch.rand(()).item(), os.getpid()


@pytest.mark.parametrize(
    ("dataset", "workers", "why"),
    [
        (Slow, 0, "num_workers=0"),
        (Slow, 1, "num_workers=1"),
        (OwnsGenerator, 2, "generator"),
        (SharesFile, 2, "something open"),
        (Stream, 2, "IterableDataset"),
    ],
)
def test_some_loaders_give_the_stock_batches_bit_for_bit(dataset, workers, why):
    def run(wrap):
        torch.manual_seed(0)
        loader = wrap(DataLoader(Slow(12) if dataset is Slow else dataset(), num_workers=workers))
        return [epoch(loader)[:2] for _ in range(2)], loader

    (plain, _), (tuned, loader) = run(lambda loader: loader), run(adaptive)
    assert tuned == plain
    assert why in loader.tuning_report.notes[0] and not loader.tuning_report.changes


class Remembers(Slow):
    @functools.cache  # noqa: B019
    def value(self, index):
        return 0.0


class AsksForItsWorker(Slow):
    def value(self, index):
        return get_worker_info().num_workers


class MakesGeneratorLate(Slow):
    def value(self, index):
        vars(self).setdefault("rng", np.random.default_rng(0))
        return 0.0


def shard(worker):
    get_worker_info().dataset.shard = worker


@pytest.mark.parametrize(
    ("dataset", "init", "why"),
    [
        (Remembers, None, "changes as it is read (Remembers.value)"),
        (AsksForItsWorker, None, "get_worker_info()"),
        (MakesGeneratorLate, None, "generator of its own (dataset.rng)"),
        (Slow, shard, "worker_init_fn changes the dataset"),
    ],
)
def test_what_the_scripts_own_workers_show_keeps_their_number(dataset, init, why):
    loader = adaptive(DataLoader(dataset(50), num_workers=2, worker_init_fn=init))
    assert len(epoch(loader)[2]) == 2
    assert why in loader.tuning_report.notes[0] and not loader.tuning_report.changes


def test_tuning_runs_none_of_the_scripts_code_an_extra_time(tmp_path):
    def note(text):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{text}\n")

    class Noting(Slow):
        def value(self, index):
            note(f"read {index}")
            return 0.0

    init = {"worker_init_fn": lambda worker: note(f"init {worker}")}
    assert len(epoch(adaptive(DataLoader(Noting(80), num_workers=2, **init)))[2]) > 2
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == len(set(calls)) > 82


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({}, "num_workers=0"),
        ({"num_workers": 2, "timeout": 60}, "timeout"),
        ({"num_workers": 2, "in_order": False}, "in_order=False"),
    ],
)
def test_some_loaders_keep_torchs_own_iterator_and_get_advice(arguments, why):
    dataset = Slow(length=2000)  # in short epochs on a busy machine, forks would eat the gain
    loader = adaptive(DataLoader(dataset, **arguments))
    assert iter(loader).__class__ is type(iter(DataLoader(dataset, **arguments)))
    for _ in loader:
        time.sleep(0.003)
        if len(loader.tuning_report.notes) == 2:
            break
    held, advice = loader.tuning_report.notes
    assert why in held and advice.startswith("Predicted: num_workers=")
    assert not loader.tuning_report.changes


def test_a_short_lived_loader_starts_nothing_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(os, "fork", None)
    list(adaptive(DataLoader(range(8))))
    before = psutil.Process().num_fds()
    for length in range(200):
        loader = adaptive(DataLoader(range(length), batch_size=64))
        assert sum(map(len, loader)) == length
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loop_may_be_inside_torch_compile(workers):
    @torch.compile(backend="eager")
    def total(loader):
        return sum(batch.sum() for batch in itertools.chain(loader))

    assert total(adaptive(DataLoader(torch.ones(80), batch_size=8, num_workers=workers))) == 80


def test_a_subclass_and_a_pickled_copy_stay_adaptive():
    class Doubling(DataLoader):
        def __iter__(self):
            return ([2 * batch[0], *batch[1:]] for batch in super().__iter__())

    indices, _, pids = epoch(adaptive(Doubling(Slow(80), num_workers=2)))
    assert indices == tuple(range(0, 160, 2)) and len(pids) > 2
    twin = copy.deepcopy(adaptive(DataLoader(Slow(80), num_workers=2)))
    epoch(twin)
    assert pickle.loads(pickle.dumps(twin.tuning_report)).changes


def test_a_stateful_loader_is_left_alone():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader = adaptive(stateful(Slow(4)))
    assert epoch(loader)[2] == {os.getpid()}
    assert "StatefulDataLoader" in loader.tuning_report.notes[0]


def test_bad_arguments_are_named():
    with pytest.raises(UserError, match="needs a DataLoader, and got Slow"):
        adaptive(Slow())
    with pytest.raises(UserError, match="max_memory"):
        adaptive(DataLoader(Slow()), max_memory="plenty")


class DiesInThirdWorker(Slow):
    def value(self, index):
        if worker_id() == 2:
            os._exit(1)
        return 0.0


def test_the_job_outlives_new_workers_that_die_and_the_log_says_so(caplog):
    loader = adaptive(DataLoader(DiesInThirdWorker(100), num_workers=2))
    assert epoch(loader)[0] == tuple(range(100))
    assert "taken back: a worker" in caplog.text and "exited unexpectedly" in caplog.text
