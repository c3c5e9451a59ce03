import gc
import itertools

import pytest
from torch.utils.data import DataLoader, Dataset

from ddp_bench import autotune
from ddp_bench.base import _compat
from ddp_bench.loader.inspection.wrappers import restartable, unwrap, why_fixed


class Prefetcher:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        return zip(*self.loaders, strict=True)


class Endless(DataLoader):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.steps = len(self.batch_sampler)
        object.__setattr__(self, "batch_sampler", itertools.cycle(list(self.batch_sampler)))
        self.stream = super().__iter__()

    def __len__(self):
        return self.steps

    def __iter__(self):
        return (next(self.stream) for _ in range(self.steps))

    def __del__(self):
        _compat.stop_iterator(self.stream)


def test_the_one_loader_inside_a_wrapper_is_found():
    inner = DataLoader(range(4))
    assert unwrap(inner) is unwrap(Prefetcher(inner)) is unwrap(Prefetcher(Prefetcher(inner)))
    both = Prefetcher(inner, DataLoader(range(4)))
    assert unwrap(both) is both
    dataset = Dataset()
    dataset.source = inner
    assert unwrap(dataset) is dataset


def test_a_web_loader_is_not_taken_for_a_dataset():
    web = pytest.importorskip("webdataset").WebLoader(range(8), batch_size=2, num_workers=1)
    assert unwrap(web.unbatched().shuffle(4)).num_workers == 1


def test_an_endless_loader_keeps_its_workers_its_settings_and_its_place():
    loader = Endless(range(8), batch_size=4, num_workers=1)
    found = autotune(Prefetcher(loader), step_time=0.01)
    assert found["num_workers"] == 1
    assert "cannot be changed" in found.report.warnings[0].message
    gc.collect()
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_an_endless_loader_can_be_read_epoch_by_epoch():
    stock = restartable(Endless(range(8), batch_size=4))
    assert why_fixed(stock) is None
    for _ in range(2):
        assert sorted(index for batch in stock for index in batch.tolist()) == list(range(8))
