"""`adaptive` as a script uses it. The datasets sleep, so that workers always pay."""

import copy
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


def test_a_loader_with_no_workers_gets_some_and_the_draws_do_not_depend_on_that(caplog):
    def run(max_memory=None):
        torch.manual_seed(0)
        loader = DataLoader(Slow(), shuffle=True)
        assert (
            adaptive(loader, max_memory) is loader
            and type(loader) is DataLoader
            and len(loader) == 40
        )
        assert loader.collate_fn is default_collate
        return epoch(loader), loader.tuning_report

    (indices, values, pids), report = run()
    assert os.getpid() in pids and len(pids) > 2
    assert report.changes[0].settings.num_workers > 1 and report.recommended.num_workers > 1
    assert caplog.text.count(": now num_workers") == len(report.changes)
    assert "test_adaptive_loader.py:" in caplog.messages[0]
    assert run(max_memory=1)[0] == (indices, values, {os.getpid()})


def test_max_memory_limits_the_workers():
    loader = adaptive(DataLoader(Slow()), max_memory="100MiB")
    epoch(loader)
    assert max(change.settings.num_workers for change in loader.tuning_report.changes) == 2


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
        self.file.seek(index)
        return self.file.read(1)[0]


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id if info else 0, 24, 2):
            time.sleep(0.02)
            yield index, torch.rand(()).item(), os.getpid()


@pytest.mark.parametrize(
    ("dataset", "workers", "why"),
    [
        (OwnsGenerator, 0, "generator"),
        (OwnsGenerator, 2, "generator"),
        (SharesFile, 0, "something open"),
        (Stream, 0, "stream"),
        (Stream, 2, "stream"),
    ],
)
def test_the_worker_count_stays_where_it_could_change_the_data(dataset, workers, why):
    def run(wrap):
        torch.manual_seed(0)
        loader = wrap(DataLoader(dataset(), num_workers=workers))
        epochs = [epoch(loader)[:2] for _ in range(2)]
        deadline = time.monotonic() + 60  # it is checked only once the job has waited
        while wrap is adaptive and not loader.tuning_report.notes and time.monotonic() < deadline:
            epoch(loader)
        return epochs, loader

    (plain, _), (tuned, loader) = run(lambda loader: loader), run(adaptive)
    assert tuned == plain
    assert why in loader.tuning_report.notes[0]
    assert all(change.settings.num_workers == workers for change in loader.tuning_report.changes)


class Edited(Slow):
    level = 0

    def value(self, index):
        return self.level


@pytest.mark.parametrize("wait_s", [0.03, 0.12])
def test_a_script_that_edits_its_dataset_at_each_step_still_sees_the_edits(wait_s):
    dataset = Edited(10, wait_s)
    loader = adaptive(DataLoader(dataset))
    _, levels, _ = epoch(loader, lambda number: setattr(dataset, "level", max(0, number)))
    assert levels == (0, *range(9))


class HardestFirst(list):
    pass


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"sampler": HardestFirst(range(12))}, "(HardestFirst) may depend on the steps"),
        ({"num_workers": 1, "timeout": 60}, "timeout"),
        ({"num_workers": 1, "in_order": False}, "in_order=False"),
    ],
)
def test_some_loaders_keep_torchs_own_iterator_and_get_advice(arguments, why):
    loader = adaptive(DataLoader(Slow(12), **arguments))
    assert iter(loader).__class__ is type(iter(DataLoader(Slow(), **arguments)))
    while len(loader.tuning_report.notes) < 2:
        epoch(loader)
    held, advice = loader.tuning_report.notes[:2]
    assert why in held and advice.startswith("Predicted: num_workers=")
    assert not loader.tuning_report.changes


def test_a_short_lived_loader_starts_nothing_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(os, "fork", None)
    monkeypatch.setattr("ddp_bench.job.tuner.tuner._FIRST_LOOK_S", 60)
    list(adaptive(DataLoader(range(8))))
    before = psutil.Process().num_fds()
    for length in range(200):
        loader = adaptive(DataLoader(range(length), batch_size=64))
        assert sum(map(len, loader)) == length and not loader.tuning_report.notes
    assert psutil.Process().num_fds() <= before


def test_the_loop_may_be_inside_torch_compile():
    @torch.compile(backend="eager")
    def total(loader):
        return sum(batch.sum() for batch in itertools.chain(loader))

    assert total(adaptive(DataLoader(torch.ones(80), batch_size=8))) == 80


def test_a_subclass_and_a_pickled_copy_stay_adaptive():
    class Doubling(DataLoader):
        def __iter__(self):
            return ([2 * batch[0], *batch[1:]] for batch in super().__iter__())

    indices, _, pids = epoch(adaptive(Doubling(Slow(20))))
    assert indices == tuple(range(0, 40, 2)) and len(pids) > 1
    twin = copy.deepcopy(adaptive(DataLoader(Slow(20))))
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
    loader = adaptive(DataLoader(DiesInThirdWorker(60)))
    assert epoch(loader)[0] == tuple(range(60))
    assert "taken back: a worker" in caplog.text and "exited unexpectedly" in caplog.text
