"""What workers may not do to a job, whatever fails in them. The tests make the switches."""

import gc
import itertools
import multiprocessing
import os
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
from ddp_bench.loader.resizable.template import ForkedTemplate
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

    def __iter__(self):
        return resizable_iterator(self.loader, self.control)

    def switch(self, workers, prefetch=2):
        self.control.settings = Settings.of(workers, prefetch)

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
        loader = Switched(DataLoader(Numbers(10**5), 2, num_workers=2, collate_fn=padded))
        for number, batch in zip(range(count), loader, strict=False):
            assert batch[0] == [2 * number, 2 * number + 1]
            loader.switch(1 + number % 15 // 5, 1 + number % 2)
        assert loader.control.may_resize and not loader.failures

    switch_often(30)
    counts, memory = usage()
    switch_often(300)
    assert all(now <= before for now, before in zip(usage()[0], counts, strict=True))
    assert usage()[1] < memory + 20 * 2**20  # one batch of each switch would be 60 MB


def test_ctrl_c_while_a_worker_is_added_leaves_no_process_to_wait_for(monkeypatch):
    def interrupted(worker):
        start_receiving(worker)
        if worker.joined_late:
            raise KeyboardInterrupt

    start_receiving = pool.Worker.start_receiving
    monkeypatch.setattr(pool.Worker, "start_receiving", interrupted)
    (processes, *_), _ = usage()
    with pytest.raises(KeyboardInterrupt):
        Switched(DataLoader(Numbers(), num_workers=2)).epoch(workers=3)
    until(lambda: usage()[0][0] <= processes)


def refuse():
    raise OSError("no licence for another reader")


@pytest.mark.parametrize("fail", [lambda: os._exit(1), refuse, sys.exit])
def test_it_goes_back_when_added_workers_fail(fail):
    def read(index):
        time.sleep(0.01)
        if worker_id() >= 2:
            fail()

    loader = Switched(DataLoader(Numbers(48, read), num_workers=2))
    assert loader.epoch(workers=4) == list(range(48))
    assert loader.failures and loader.control.settings == loader.control.script_settings


def test_it_goes_back_when_no_process_can_be_started(monkeypatch):
    def no_start(*arguments):
        raise BlockingIOError("Resource temporarily unavailable")

    monkeypatch.setattr(ForkedTemplate, "start", no_start)
    loader = Switched(DataLoader(Numbers(), 2, num_workers=2))
    assert loader.epoch(4) == list(range(24)) and "temporarily unavailable" in loader.failures[0]


def test_short_epochs_keep_no_template_and_grow_at_their_start():
    loader = Switched(DataLoader(Numbers(), num_workers=2))
    loader.epoch(2)
    children = []
    loader.epoch(3, step=lambda number: children.append(len(psutil.Process().children())))
    assert len(loader.pids) == 2 and max(children) <= len(psutil.Process().children()) + 2
    assert loader.epoch(3) == list(range(24)) and len(loader.pids) == 3


def test_a_worker_that_is_given_back_and_wanted_again_is_initialized_once(tmp_path):
    def init(worker):
        (tmp_path / str(worker)).touch(exist_ok=False)

    dataset = Numbers(60, lambda index: time.sleep(0.01))
    loader = Switched(DataLoader(dataset, num_workers=2, worker_init_fn=init))
    indices = loader.epoch(1, step=lambda number: number == 30 and loader.switch(2))
    assert indices == list(range(60)) and len(loader.pids) == 2 and not loader.failures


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


def test_a_slow_read_is_not_cut_short_at_a_break(tmp_path):
    shard = tmp_path / "shard"

    def read(index):
        if index == 32:
            shard.write_text("half")
            time.sleep(1.0)
            shard.write_text("whole")

    loader = Switched(DataLoader(Numbers(80, read), 8, num_workers=2))
    loader.switch(3)
    for number, _ in enumerate(loader):
        if number == 3:
            until(shard.exists)
            break
    assert shard.read_text() == "whole"


def test_every_worker_runs_the_scripts_signal_handler_and_the_template_does_not(tmp_path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / str(worker_id())).touch())
    loader = Switched(DataLoader(Numbers(60, lambda index: time.sleep(0.01)), num_workers=2))
    try:
        iterator = iter(loader)
        loader.switch(3)
        pids = {int(pid) for _, pid in itertools.islice(iterator, 40)}
        for pid in pids | {psutil.Process(pid).ppid() for pid in pids} - {os.getpid()}:
            os.kill(pid, signal.SIGUSR1)
        assert len(list(iterator)) == 20 and len(pids) == 3 and not loader.failures
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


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
    loader = Switched(DataLoader(dataset, num_workers=2, multiprocessing_context=method))
    for scale, worker in loader:
        assert scale == 1
        dataset.scale = 2
        loader.switch(3)
        workers.add(int(worker))
        if len(workers) == 3:
            break
    assert len(workers) == 3, loader.control.why_workers_fixed


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_the_scripts_own_pinning_is_done_off_the_training_thread(monkeypatch):
    def pin(batch):  # stands in for the copy, which needs a GPU
        return 1 / (batch[0][0].item() - 20), threading.current_thread()

    monkeypatch.setattr(maker, "pin_function", lambda: pin)
    batches = iter(Switched(DataLoader(Numbers(), 4, num_workers=2, pin_memory=True)))
    assert all(thread is not threading.main_thread() for _, thread in itertools.islice(batches, 5))
    with pytest.raises(ZeroDivisionError):
        next(batches)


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
    loader = Switched(DataLoader(Numbers(read=read), num_workers=2))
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


def test_a_worker_leaves_if_a_handler_raises_just_after_its_fork(monkeypatch):
    started, start_now = [], pool.start_now

    def interrupted(*arguments):
        started.append(start_now(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(pool, "start_now", interrupted)
    with pytest.raises(KeyboardInterrupt):
        iter(Switched(DataLoader(Numbers(), num_workers=2)))
    until(lambda: not started[0].is_alive(), 20)
