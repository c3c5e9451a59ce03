import asyncio
import functools
import itertools
import multiprocessing
import random
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ddp_bench.loader.safety.probe import probe

MODULE_CACHE = {}
MODULE_GENERATOR = np.random.default_rng(0)


class Reads(Dataset):
    def __init__(self, read, **held):
        self.read = read
        vars(self).update(held)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return self.read(self, index)


def facts_of(read, loader=(), **held):
    return probe(DataLoader(Reads(read, **held), batch_size=4, **dict(loader)), patience_s=20)


def slowly(index):
    time.sleep(0.01)
    return index


def states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_an_ordinary_dataset_raises_no_suspicion_and_is_left_as_it_was():
    def read(data, index):
        data.reads += 1
        return slowly(torch.rand(2) + random.random() + np.random.rand())

    data = Reads(read, reads=0)
    before = states()
    facts = probe(DataLoader(data, batch_size=4, shuffle=True), patience_s=20)
    assert (data.reads, states()) == (0, before)
    assert min(facts.read_s + facts.reread_s) > 0.005
    assert not (facts.caches or facts.fork_problem or facts.error or facts.retained_bytes)
    assert not (facts.repeats_each_epoch or facts.repeats_in_workers)


def kept_in(cache, index):
    if index not in cache:
        cache[index] = np.ones(10_000 + slowly(0), np.uint8)
    return cache[index]


@pytest.mark.parametrize("where", ["attribute", "module", "lru_cache"])
def test_a_cache_in_the_process_is_seen_and_weighed(where):
    cached = functools.cache(lambda index: kept_in({}, index))
    reads = {
        "attribute": lambda data, index: kept_in(data.kept, index),
        "module": lambda data, index: kept_in(MODULE_CACHE, index),
        "lru_cache": lambda data, index: cached(index),
    }
    facts = facts_of(reads[where], kept={})
    assert facts.caches
    assert facts.retained_bytes == pytest.approx(10_000, rel=0.2)
    assert not MODULE_CACHE


def test_a_cache_on_disk_is_not_taken_for_one_in_the_process(tmp_path):
    def read(data, index):
        if not (file := tmp_path / str(index)).exists():
            file.write_text(str(slowly(index)))
        return index

    assert not facts_of(read).caches


@pytest.mark.parametrize(
    ("first_ms", "again_ms", "caches"),
    [
        ((2.0, 0.40, 0.28, 0.25, 0.15), 0.12, False),  # a new process that is warming up
        ((2.0, 0.55, 0.48, -6.0, 0.45), 0.05, True),  # a clock reading that was interrupted
        ((9.0, 8.00, 0.05, 8.00, 8.00), 0.05, True),  # one sample was in the cache already
    ],
)
def test_warming_up_is_not_taken_for_a_cache(monkeypatch, first_ms, again_ms, caches):
    def clock():
        for milliseconds in (*first_ms, *[again_ms] * len(first_ms)):
            yield from (0.0, milliseconds / 1000)

    monkeypatch.setattr("ddp_bench.loader.safety.probe_worker._clock_s", clock().__next__)
    assert facts_of(lambda data, index: index).caches == caches


@pytest.mark.parametrize(("later_ms", "caches"), [(0.4, False), (3.0, True)])
def test_what_a_new_process_still_pays_after_a_shared_cache_has_filled(
    monkeypatch, tmp_path, later_ms, caches
):
    def clock():
        first_ms = later_ms if (tmp_path / "filled").exists() else 8.0
        (tmp_path / "filled").touch()
        for milliseconds in [first_ms] * 5 + [0.05] * 5:
            yield from (0.0, milliseconds / 1000)

    monkeypatch.setattr("ddp_bench.loader.safety.probe_worker._clock_s", clock().__next__)
    assert facts_of(lambda data, index: index).caches == caches


def test_a_running_thread_pool_is_named():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        facts = facts_of(lambda data, index: data.pool.submit(int, index).result(), pool=pool)
    assert "dataset.pool (ThreadPoolExecutor)" in facts.fork_problem


def test_an_event_loop_that_is_polled_with_a_timeout_is_found():
    def read(data, index):
        done = threading.Event()
        data.loop.call_soon_threadsafe(done.set)
        while not done.wait(0.3):
            pass

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    facts = facts_of(read, loop=loop)
    loop.call_soon_threadsafe(loop.stop), thread.join(), loop.close()
    assert "dataset.loop" in facts.fork_problem


@pytest.mark.parametrize("wait", [time.sleep, threading.Event().wait])
def test_slow_storage_is_neither_a_deadlock_nor_waited_for(wait):
    def read(data, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(wait, 3600).result()

    facts = probe(DataLoader(Reads(read)))
    assert (facts.fork_problem, facts.read_s) == (None, ())


def test_an_error_is_blamed_on_the_fork_only_where_it_says_so():
    def refuse(data, index):
        raise RuntimeError("This class is not fork-safe")

    assert "not fork-safe" in facts_of(refuse).fork_problem
    facts = facts_of(lambda data, index: {}["label"])
    assert (facts.fork_problem, facts.error) == (None, "KeyError: 'label'")


def reseed(worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def reseed_by_id(worker):
    get_worker_info().dataset.rng = np.random.default_rng(worker)


def lazily_seeded(data, index):
    data.rng = data.lazy = data.lazy or np.random.default_rng(torch.initial_seed())
    return data.rng.random()


@pytest.mark.parametrize(
    ("read", "start", "each_epoch", "in_workers"),
    [
        (lambda data, index: data.rng.random() + random.random(), None, True, True),
        (lambda data, index: data.rng.random() < 1e-9, None, True, True),
        (lambda data, index: MODULE_GENERATOR.random(), None, True, True),
        (lambda data, index: data.rng.random(), reseed, False, False),
        (lambda data, index: data.rng.random(), reseed_by_id, True, False),
        (lazily_seeded, None, False, False),
        (lambda data, index: np.random.default_rng().random(), None, False, False),
        (lambda data, index: (data.own.seed(index), data.own.random()), None, False, False),
    ],
)
def test_draws_that_workers_would_repeat(read, start, each_epoch, in_workers):
    held = {"rng": np.random.default_rng(), "own": random.Random(), "lazy": None}
    facts = facts_of(read, {"worker_init_fn": start}, **held)
    assert bool(facts.repeats_each_epoch) == each_epoch
    assert bool(facts.repeats_in_workers) == in_workers


def test_each_of_several_generators_is_followed():
    transforms = [random.Random(), random.Random()]
    assert facts_of(lambda data, index: transforms[0].random() < 0).repeats_in_workers


def test_a_generator_that_only_rare_samples_use_is_left_in_doubt():
    rng = random.Random()
    facts = facts_of(lambda data, index: index < 0 and data.rng.random(), rng=rng)
    assert facts.unverified_generator == "dataset.rng"
    assert facts_of(lambda data, index: index, rng=rng).unverified_generator is None


@pytest.mark.parametrize("empty", [lambda: torch.empty(256), lambda: np.empty(64)])
def test_uninitialized_memory_is_not_state(empty):
    counts = itertools.count(1)

    def read(data, index):
        sample = empty()
        result = sample * 1
        sample[:] = next(counts)  # what the next read's buffer would hold
        return result

    assert facts_of(read).repeats_each_epoch is None


def test_a_collate_function_that_owns_a_generator():
    generator = torch.Generator()
    collate = {"collate_fn": lambda samples: torch.rand(len(samples), generator=generator)}
    assert facts_of(lambda data, index: index, collate).repeats_in_workers == "generator"


def test_a_stream_that_counts_its_own_epochs_would_start_over():
    class Reshuffled(IterableDataset):
        epochs = 0

        def __iter__(self):
            self.epochs += 1
            return iter(random.Random(self.epochs).sample(range(100), 100))

    assert probe(DataLoader(Reshuffled()), patience_s=20).repeats_each_epoch


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b", "deleted"])
def test_the_position_of_an_open_file_stays(tmp_path, mode):
    (path := tmp_path / "records").touch()
    with tempfile.TemporaryFile(buffering=0) if mode == "deleted" else path.open(mode, 0) as file:
        file.seek(7)
        facts = facts_of(lambda data, index: data.file.seek(100 + index), file=file)
        assert file.tell() == 7
    assert facts.shared_file


def test_a_log_that_the_dataset_writes_is_not_a_shared_source(tmp_path):
    with (tmp_path / "log").open("w+b", 0) as log:
        assert not facts_of(lambda data, index: data.log.write(b"read"), log=log).shared_file


def test_a_dataset_with_a_connection_or_a_spawning_loader_is_not_read(tmp_path):
    def read(data, index):
        (tmp_path / "read").touch()

    server = socket.create_server(("127.0.0.1", 0))
    with server, socket.create_connection(server.getsockname()) as link:
        assert facts_of(read, link=link).handles == ("dataset.link (socket)",)
    facts_of(read, {"num_workers": 1, "multiprocessing_context": "spawn"})
    assert not (tmp_path / "read").exists()


def only_when_spawned(data, index):
    assert multiprocessing.get_start_method() == "spawn"
    return index


@pytest.mark.slow
def test_a_spawning_loader_is_probed_in_a_spawned_process():
    spawning = {"num_workers": 1, "multiprocessing_context": "spawn"}
    facts = probe(DataLoader(Reads(only_when_spawned), **spawning), 20, spawn=True)
    assert facts.read_s
    unpicklable = DataLoader(Reads(lambda data, index: 0), **spawning)
    assert probe(unpicklable, spawn=True).read_s == ()


@pytest.mark.parametrize(("strict", "most"), [(True, 3), (False, None)])
def test_a_stream_that_raises_in_a_worker_with_no_shard(strict, most):
    class ThreeShards(IterableDataset):
        def __iter__(self):
            shards = range(3)[get_worker_info().id :: get_worker_info().num_workers]
            assert shards or not strict
            return iter(shards)

    assert probe(DataLoader(ThreeShards()), patience_s=20).most_workers == most
