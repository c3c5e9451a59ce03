"""Ranks are threads where they need only a store, and forks where they need a process group."""

import gc
import logging
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ddp_bench.base import _compat
from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.trials.ranks import transports
from ddp_bench.trials.ranks.control_group import ControlGroup
from ddp_bench.trials.ranks.failures import Raised, RankLost
from ddp_bench.trials.ranks.process_group import claim_gpu


@pytest.fixture
def connect(store):
    """Opens a connection to a TCPStore on loopback."""
    port = store.port  # a store that a traceback kept would crash the fork that collects it
    return lambda: dist.TCPStore("127.0.0.1", port, wait_for_workers=False)


@pytest.fixture(params=["one node", "several nodes"])
def nodes(request, monkeypatch):
    if request.param == "several nodes":
        monkeypatch.setattr(transports.SocketTransport, "connect", lambda *_: None)


def on_ranks(size, connect, work):
    def run(rank):
        with closing(ControlGroup(connect(), rank, size, 60)) as group:
            try:
                return work(group)
            except (RankLost, UserError) as error:
                return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def test_every_rank_gets_every_value_and_the_store_does_not_grow(connect, nodes):
    def work(group):
        for step in range(100):
            assert group.gather((step, group.rank)) == [(step, rank) for rank in range(3)]
        assert connect().num_keys() < 12
        large = group.gather(bytes([group.rank]) * 9 * 2**20 * (group.rank == 1))
        return [(len(value), set(value)) for value in large]

    assert on_ranks(3, connect, work) == [[(0, set()), (9 * 2**20, {1}), (0, set())]] * 3
    assert connect().num_keys() < 8


def test_ranks_on_one_node_leave_a_file_store_alone_once_they_have_met(tmp_path):
    def work(group):
        group.gather(None)
        size = file.stat().st_size
        for _ in range(100):
            group.gather(None)
        return file.stat().st_size - size

    file = tmp_path / "store"
    assert on_ranks(2, lambda: dist.FileStore(str(file), -1), work) == [0, 0]


def test_a_rank_that_does_not_answer_is_named_and_the_group_stays_failed(connect, nodes):
    given_up = threading.Event()

    def work(group):
        if group.rank:
            return given_up.wait(60)
        with pytest.raises(RankLost, match="rank 1 did not answer"):
            group.gather(None, 0.1)
        given_up.set()
        return group.gather(None)

    assert isinstance(on_ranks(2, connect, work)[0], RankLost)


def test_another_thread_can_end_a_gather(connect, nodes):
    ended = threading.Event()

    def interrupt(group):
        while not ended.wait(0.05):
            group.interrupt(connect())

    def work(group):
        if group.rank:
            return ended.wait(60)
        threading.Thread(target=interrupt, args=[group]).start()
        try:
            return group.gather(None, 3600)
        finally:
            ended.set()

    assert isinstance(on_ranks(2, connect, work)[0], RankLost)


def join_late_then_not_at_all(rank, file, results):
    dist.init_process_group("gloo", f"file://{file}", timedelta(seconds=120), 2, rank)
    logging.getLogger("ddp_bench").addFilter(lambda record: results.put(record.getMessage()))
    dist.barrier()
    while rank and results.empty():  # until rank 0 has said that it is waiting
        time.sleep(0.01)
    with closing(ControlGroup.join(None, 0.05, "autotune")) as group:
        results.put(group.gather(rank))
    _compat.default_store().set_timeout(timedelta(seconds=0.1))
    for turn in range(2):
        if rank == turn:
            with pytest.raises(JobFailure) as caught:
                ControlGroup.join(None, 0.05, "audit")
            results.put(caught.value.reason.partition(" within")[0])
        dist.barrier()


def test_a_late_rank_is_waited_for_and_one_that_never_calls_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    results = multiprocessing.get_context("fork").SimpleQueue()
    arguments = tmp_path / "store", results
    gc.collect()
    torch.multiprocessing.start_processes(
        join_late_then_not_at_all, arguments, 2, True, False, "fork"
    )
    assert results.get().startswith("ddp_bench is waiting for rank 1 to call autotune()")
    assert [results.get() for _ in range(4)] == [[0, 1]] * 2 + ["rank 1 did not call audit()"] * 2


@pytest.mark.parametrize(
    ("usable", "refusal"), [(False, "cannot use one here"), (True, "Ranks 0 and 1 would share")]
)
def test_every_rank_refuses_a_gpu_that_it_cannot_have(connect, monkeypatch, usable, refusal):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(usable))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    assert all(refusal in str(error) for error in on_ranks(2, connect, claim_gpu))


@pytest.mark.parametrize(
    ("error", "second_hand"),
    [
        (ConnectionResetError(104, "Connection reset by peer"), False),
        (RuntimeError("S3: Connection closed by the server"), False),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True),
        (RankLost("rank 1 has failed or left"), True),
    ],
)
def test_only_our_own_links_errors_mean_that_a_rank_has_gone(error, second_hand):
    assert Raised.of(error, 0).second_hand is second_hand
