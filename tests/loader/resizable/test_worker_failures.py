"""What workers may not do to a job, whatever fails in them. The tests make the switches."""

import fcntl
import gc
import itertools
import multiprocessing
import os
import select
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.hooks.recorder import worker_id
from ddp_bench.loader.resizable import maker, pool
from ddp_bench.loader.resizable.control import LoaderControl
from ddp_bench.loader.resizable.iterator import resizable_iterator
from tests.e2e.running import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("forks"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Numbers(Dataset):
    def __init__(self, length=24, read=None):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.read:
            self.read(index)
        return index, os.getpid()


class Switched:
    """A loader whose settings the test assigns."""

    def __init__(self, loader):
        given = Settings.of(loader.num_workers, loader.prefetch_factor, pin=loader.pin_memory)
        self.loader, self.control, self.failures = loader, LoaderControl(given, BatchCosts()), []
        self.control.on_failure = lambda failed, problem: self.failures.append(problem)
        self.control.check_wanted = True

    def __iter__(self):
        return resizable_iterator(self.loader, self.control)

    def switch(self, workers, prefetch=2, pin=False):
        self.control.settings = Settings.of(workers, prefetch, pin=pin)

    def epoch(self, workers, at=1, step=lambda number: None):
        """The indices, and the processes that read them, with a switch after batch `at`."""
        indices, self.pids = [], set()
        for number, (index, pid) in enumerate(self):
            indices += index.tolist()
            self.pids |= set(pid.tolist())
            if number == at:
                self.switch(workers)
            step(number)
        return indices


def usage():
    gc.collect()
    process = psutil.Process()
    counts = len(process.children(recursive=True)), process.num_fds(), threading.active_count()
    return counts, process.memory_info().rss


def padded(samples):
    return [index for index, _ in samples], bytes(2 * 10**5)


def test_300_switches_leak_nothing():
    def switch_often(count):
        loader = Switched(DataLoader(Numbers(10**5), 2, num_workers=1, collate_fn=padded))
        for number, batch in zip(range(count), loader, strict=False):
            assert batch[0] == [2 * number, 2 * number + 1]
            loader.switch(1 + number % 10 // 5, 1 + number % 2)
        assert loader.control.stateless and not loader.failures

    switch_often(30)
    counts, memory = usage()
    switch_often(300)
    assert all(now <= before for now, before in zip(usage()[0], counts, strict=True))
    assert usage()[1] < memory + 20 * 2**20  # one batch of each switch would be 60 MB


def deadlock():
    threading.Event().wait()


def refuse():
    raise OSError("no licence for another reader")


@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize("fail", [deadlock, lambda: os._exit(1), refuse, sys.exit])
def test_it_goes_back_when_added_workers_fail(fail, own, monkeypatch):
    monkeypatch.setattr(pool, "DEADLOCK_S", 0.2)

    def read(index):
        time.sleep(0.01)
        if index > 5 and worker_id() is not None and worker_id() >= own:
            fail()

    loader = Switched(DataLoader(Numbers(48, read), num_workers=own))
    assert loader.epoch(workers=3) == list(range(48))
    assert loader.failures and loader.control.settings == loader.control.given


def test_it_goes_back_when_no_process_can_be_started(monkeypatch):
    def no_fork():
        raise BlockingIOError("Resource temporarily unavailable")

    loader = Switched(DataLoader(Numbers(), 2))
    indices = loader.epoch(2, step=lambda number: monkeypatch.setattr(os, "fork", no_fork))
    assert indices == list(range(24)) and "temporarily unavailable" in loader.failures[0]


@pytest.mark.parametrize("workers", [2, 3])
def test_a_worker_that_dies_holding_a_lock_raises_torchs_error(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(maker, "LOST_BATCH_S", 0.5)
    monkeypatch.setattr(pool, "_EXIT_S", 0.1)
    lock, died = multiprocessing.Lock(), tmp_path / "died"

    def read(index):
        with lock:
            if index == 15 and not died.exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(
        RuntimeError, match=r"DataLoader worker \(pid\(s\) \d+\) exited unexpectedly"
    ):
        Switched(DataLoader(Numbers(read=read), num_workers=2)).epoch(workers)


@pytest.mark.parametrize("slow_index", [0, 4], ids=["in the check", "in a worker, at a break"])
def test_a_slow_read_is_neither_cut_short_nor_read_beside(slow_index, tmp_path):
    shard = tmp_path / "shard"

    def read(index):
        if index // 8 == slow_index and not shard.exists():
            shard.write_text("half")
            time.sleep(1.0)
            shard.write_text("whole")
        assert index // 8 != slow_index or shard.read_text() == "whole"

    loader = Switched(DataLoader(Numbers(80, read), 8))
    loader.switch(2)
    for number, _ in enumerate(loader):
        while number == 3 and not shard.exists():
            time.sleep(0.01)
        if number == 3:
            break
    assert shard.read_text() == "whole" and loader.control.stateless


def test_added_workers_hold_none_of_the_scripts_pipes_and_locks(tmp_path):
    reader, writer = os.pipe()
    written, read = open(tmp_path / "written", "wb"), open(__file__, "rb")  # noqa: SIM115
    for file in (written, read):
        fcntl.flock(file, fcntl.LOCK_EX)

    def step(number):
        if number == 12:
            assert loader.pids - {os.getpid()}
            os.close(writer), written.close(), read.close()
            assert select.select([reader], [], [], 10)[0] and os.read(reader, 1) == b""
            for path in (tmp_path / "written", __file__):
                with open(path) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    (loader := Switched(DataLoader(Numbers()))).epoch(2, step=step)
    os.close(reader)


def test_a_dataset_that_reaches_the_script_is_not_read_by_the_check():
    count = multiprocessing.Value("i")

    def read(index):
        count.value += 1

    loader = Switched(DataLoader(Numbers(read=read)))
    loader.epoch(2)
    assert count.value == 24 and loader.pids == {os.getpid()}
    assert "count" in loader.control.objection


def test_only_the_scripts_own_workers_run_its_signal_handler(tmp_path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / str(worker_id())).touch())
    loader = Switched(DataLoader(Numbers(60, lambda index: time.sleep(0.01)), num_workers=1))
    try:
        iterator = iter(loader)
        loader.switch(3)
        pids = {int(pid) for _, pid in itertools.islice(iterator, 40)}
        for pid in pids | {psutil.Process(min(pids)).ppid()}:
            os.kill(pid, signal.SIGUSR1)
        assert len(list(iterator)) == 20 and len(pids) == 3 and not loader.failures
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


class Scaled(Dataset):
    def __init__(self):
        self.scale, self.table, self.lock = 1, torch.ones(3), None

    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.03)
        return self.scale * self.table[0], os.getpid()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_late_worker_sees_the_dataset_as_it_was_at_iter(method):
    dataset, workers = Scaled(), set()
    dataset.lock = multiprocessing.get_context(method).Lock()  # it can be pickled only for a child
    loader = Switched(DataLoader(dataset, num_workers=1, multiprocessing_context=method))
    for scale, worker in loader:
        assert scale == 1
        dataset.scale = 2
        loader.switch(2)
        workers.add(int(worker))
        if len(workers) == 2:
            break
    assert len(workers) == 2, loader.control.objection


def test_pinning_begins_in_mid_epoch_and_off_the_training_thread(monkeypatch):
    pinners = []

    def pin(batch):  # stands in for the copy, which needs a GPU
        pinners.append(threading.current_thread())
        return [*batch, "pinned"]

    monkeypatch.setattr(maker, "pin_function", lambda: pin)
    loader, pinned = Switched(DataLoader(Numbers(48), 4, num_workers=1)), []
    for batch in loader:
        pinned.append(batch[-1] == "pinned")
        loader.switch(1, pin=True)
    assert not pinned[0] and all(pinned[3:])
    assert threading.main_thread() not in pinners


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_cannot_be_pinned_raises_only_if_the_script_asked(workers, monkeypatch):
    monkeypatch.setattr(maker, "pin_function", lambda: lambda batch: 1 / 0)
    loader = Switched(DataLoader(Numbers(), 4, num_workers=workers))
    loader.switch(workers, pin=True)
    assert len(list(loader)) == 6 and "pinning a batch raised" in loader.failures[0]
    assert loader.control.settings == loader.control.given
    with pytest.raises(ZeroDivisionError):
        list(Switched(DataLoader(Numbers(), 4, num_workers=workers, pin_memory=True)))


def test_a_handlers_exception_reaches_a_script_that_has_just_left_its_loop(tmp_path):
    rank, reading, leaving = os.getpid(), tmp_path / "reading", tmp_path / "leaving"

    def read(index):
        if index == 8:
            reading.touch()
            until(leaving.exists)
            time.sleep(0.2)  # the script now waits for this batch to end
            os.kill(rank, signal.SIGUSR1)
            time.sleep(0.5)

    previous = signal.signal(signal.SIGUSR1, lambda number, frame: sys.exit(3))
    loader = Switched(DataLoader(Numbers(read=read)))
    loader.switch(2)
    try:
        with pytest.raises(SystemExit):
            for index, _ in loader:
                if index == 7:
                    until(reading.exists)
                    leaving.touch()
                    break
            time.sleep(20)
    finally:
        signal.signal(signal.SIGUSR1, previous)
