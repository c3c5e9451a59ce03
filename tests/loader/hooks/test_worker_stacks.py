import time

import pytest
from torch.utils.data import DataLoader

from ddp_bench.loader.hooks import stack_sampler, worker_stacks
from ddp_bench.loader.hooks.recorder import Recorder, TimedIndices
from ddp_bench.loader.hooks.stuck import read_stuck
from ddp_bench.loader.hooks.worker_stacks import WorkerSampling
from tests.trials.measure.test_breakdown import Calling

BATCHES = 20  # for each of two workers


@pytest.fixture
def sampling(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_BENCH_FOLDER", str(tmp_path))
    monkeypatch.setattr(worker_stacks, "_LONGEST_SEND_PAUSE_S", 0.0)
    sampling = WorkerSampling(tmp_path / "samples")
    sampling.path.touch()
    return sampling


def nap(index):
    time.sleep(0.01)


def epoch(sampling, read=nap):
    """Reads an epoch with two sampled workers, and returns their samples and pids."""
    batches = [TimedIndices(index, [index], [sampling]) for index in range(2 * BATCHES)]
    collate = Recorder(list, None, None)
    list(DataLoader(Calling(read), batch_sampler=batches, num_workers=2, collate_fn=collate))
    return sampling.take()


def test_only_the_first_worker_is_sampled_once_a_loader_is_well_known(sampling, monkeypatch):
    monkeypatch.setattr(worker_stacks, "_WELL_SAMPLED_S", 0.01)
    early, _ = epoch(sampling)
    late, pids = epoch(sampling)
    assert (early.batches, late.batches) == (2 * (BATCHES - 1), BATCHES - 1)
    assert len(pids) == 2


def test_a_worker_that_was_left_out_is_sampled_once_it_has_lived_long(sampling, monkeypatch):
    monkeypatch.setattr(worker_stacks, "_LONG_LIVED_S", 0.0)
    sampling.sampled_s = 100.0
    assert epoch(sampling)[0].batches == 2 * (BATCHES - 1)


def test_a_worker_that_was_left_out_still_says_where_it_hangs(sampling, monkeypatch, tmp_path):
    def hang_until_reported(index):
        until = time.monotonic() + 30
        while index == 3 and not any(tmp_path.glob("[0-9]*.stuck")) and time.monotonic() < until:
            time.sleep(0.01)

    monkeypatch.setattr(stack_sampler, "STUCK_S", 0.5)
    sampling.sampled_s = 100.0
    epoch(sampling, hang_until_reported)
    assert (1, "[3]") in [(stuck.worker, stuck.indices) for stuck in read_stuck(tmp_path)]
