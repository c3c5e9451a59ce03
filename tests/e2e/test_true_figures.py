"""Pipelines whose first batches say little of the rest, tuned for real. Their samples sleep, so
what is asserted holds on a busy machine too."""

import os
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ddp_bench import autotune

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
QUICK = {"batch_size": 2, "step_time": 0.02, "cache": False}


def kinds(found):
    return [notice.kind for notice in found.report.warnings]


class Buffered(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        time.sleep(0.5)
        for row in range(info.id, 10**7, info.num_workers) if info else range(10**7):
            time.sleep(0.02)
            yield row


def test_a_slow_first_batch_is_not_taken_for_every_batchs_cost():
    found = autotune(Buffered(), **QUICK)
    seen = found.report.trials[0].observations[0]
    assert seen.start_s >= 0.5 and seen.steady_batch_s < seen.start_s / 2
    assert 2 <= found["num_workers"] <= 10


class Sorted(Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.04 * max(0, index - 1000) / 3000)
        return index


def test_a_cost_that_rises_along_the_epoch_is_seen():
    found = autotune(Sorted(), **QUICK)
    assert found["num_workers"] >= 2 and found["prefetch_factor"] <= 2
    assert "drifting_cost" in kinds(found)


class Memoized(Dataset):
    def __init__(self, hits):
        self.kept, self.hits = {}, hits

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index not in self.kept:
            time.sleep(0.03)
            self.kept[index] = index
        elif not get_worker_info():
            (self.hits / str(index)).touch()
        return self.kept[index]


def test_a_dataset_that_caches_is_measured_on_its_second_epoch(tmp_path):
    found = autotune(data := Memoized(tmp_path), shuffle=True, **QUICK)
    assert found.report.trials[0].observations[0].whole
    assert len(list(tmp_path.iterdir())) == 40  # with no workers, a whole epoch came from the cache
    assert "dataset_cache" in kinds(found)
    assert not data.kept


class Unforkable(Dataset):
    """Notes each process that reads it without having been sent a copy."""

    def __init__(self, notes):
        self.notes, self.pid = notes, os.getpid()

    def __setstate__(self, state):
        vars(self).update(state, pid=os.getpid())

    def __len__(self):
        return 64

    def __getitem__(self, index):
        (self.notes / ("spawned" if self.pid == os.getpid() else "forked")).touch()
        return index


def test_a_loader_that_asks_for_spawn_is_never_forked(tmp_path):
    loader = DataLoader(Unforkable(tmp_path), 2, num_workers=1, multiprocessing_context="spawn")
    found = autotune(loader, step_time=0.02, num_workers=1, persistent_workers=True, budget=200)
    assert found.report.recommendations[0].samples_per_s > 0
    assert [path.name for path in tmp_path.iterdir()] == ["spawned"]


def test_a_real_step_gets_fresh_batches_in_this_process_and_the_sampler_stays_put():
    generator, seen = torch.Generator().manual_seed(0), []
    loader = DataLoader(Sorted(), 2, shuffle=True, generator=generator)
    before = generator.get_state()
    found = autotune(loader, step=lambda batch: (seen.extend(batch.tolist()), time.sleep(0.02)))
    assert len(set(seen)) > 30
    assert torch.equal(generator.get_state(), before)
    assert {trial.step for trial in found.report.trials if trial.settings.num_workers} == {"step"}
    assert found.report.trials[0].step.startswith("emulated")
