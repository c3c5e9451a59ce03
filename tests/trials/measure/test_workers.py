"""A trial in the user's process ends in time, wherever in a hand-over its worker stops."""

import multiprocessing.connection
import multiprocessing.reduction
import os
import signal
import tempfile
import threading

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from ddp_bench.trials.measure.workers import TrialWorkers
from tests.base.test_compat import pin_thread  # noqa: F401
from tests.e2e.running import is_gone

pytestmark = [
    pytest.mark.timeout(60),
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
]


class OutOfTime(Exception):
    pass


def before_passing_a_descriptor(fault):
    multiprocessing.reduction.send_handle = lambda *_: fault()


def half_way_through_a_message(fault):
    send = multiprocessing.connection.Connection._send

    def send_half(connection, data):
        if len(data) > 100:
            send(connection, data[: len(data) // 2])
            fault()
        send(connection, data)

    multiprocessing.connection.Connection._send = send_half


def before_opening_its_socket(fault):
    multiprocessing.connection.SocketListener.__init__ = lambda *_: fault()


def while_leaving(fault):
    multiprocessing.util.Finalize(None, fault, exitpriority=100)


def faulty_trial(where, number, pin, folder):
    """Its guard fires once the worker has stopped."""

    def guard():
        if psutil.Process(trial.pids[0]).status() == psutil.STATUS_STOPPED:
            raise OutOfTime

    loader = DataLoader(
        torch.ones(3, 2),
        num_workers=1,
        pin_memory=pin,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: where(lambda: signal.raise_signal(number)),
    )
    trial = TrialWorkers(loader, guard if number == signal.SIGSTOP else lambda: None, folder)
    return trial


@pytest.mark.usefixtures("pin_thread")
@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize(
    ("where", "number", "error", "message"),
    [
        (before_passing_a_descriptor, signal.SIGSTOP, OutOfTime, None),
        (half_way_through_a_message, signal.SIGSTOP, OutOfTime, None),
        (half_way_through_a_message, signal.SIGKILL, RuntimeError, "signal: Killed"),
        (before_opening_its_socket, signal.SIGSTOP, OutOfTime, None),
        (while_leaving, signal.SIGSTOP, OutOfTime, None),
    ],
)
def test_a_worker_that_stops_or_dies_ends_the_trial(
    where, number, error, message, pin, capfd, monkeypatch, scratch
):
    (elsewhere := scratch / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(elsewhere))
    monkeypatch.delitem(multiprocessing.current_process()._config, "tempdir", raising=False)
    threads = set(threading.enumerate())
    trial = faulty_trial(where, number, pin, scratch)
    try:
        batches = iter(trial)
        worker = psutil.Process(trial.pids[0])
        with pytest.raises(error, match=message):
            list(batches)
    finally:
        trial.stop(0.0)
    assert is_gone(worker)
    assert not list(elsewhere.iterdir())
    assert not [t for t in set(threading.enumerate()) - threads if t.name != "QueueFeederThread"]
    assert capfd.readouterr() == ("", "")


def test_a_hand_over_that_is_only_slow_loses_no_batch(scratch):
    def slowly(_):
        send = multiprocessing.reduction.send_handle

        def wait_for_the_guard(*arguments):
            os.read(asked, 1)
            send(*arguments)

        multiprocessing.reduction.send_handle = wait_for_the_guard

    def guard():
        if threading.current_thread() is not threading.main_thread():
            os.write(ask, b"x")

    asked, ask = os.pipe()
    loader = DataLoader([7], num_workers=1, multiprocessing_context="fork", worker_init_fn=slowly)
    trial = TrialWorkers(loader, guard, scratch)
    try:
        assert list(trial) == [7]
    finally:
        trial.stop(0.0)
        os.close(asked)
        os.close(ask)
