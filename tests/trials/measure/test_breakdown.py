import copy
import itertools
import time

import pytest
import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)
from torchvision import datasets, transforms
from torchvision.transforms import v2

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.records.run import Breakdown
from ddp_bench.trials.datasets.image_folder import ImageFolder
from ddp_bench.trials.measure import breakdown as module

AMPLE_S = 60  # these datasets end first


class Slow(torch.nn.Module):
    def forward(self, image):
        time.sleep(0.04)
        return image


def fetch_record(value=0):
    time.sleep(0.04)
    return value


def count_up(_index):
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass
    return 0


class Calling(Dataset):
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        for value in self.values:
            yield fetch_record(value)


def break_down(loader, seconds):
    return run_isolated(lambda: module.break_down(loader, seconds), 2 * AMPLE_S)


def names(breakdown):
    """Without the C call that a line makes, which Python 3.10 does not show."""
    return [stage.name.removeprefix("time.sleep in ") for stage in breakdown.stages]


@pytest.fixture
def images(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(4):
        side = 3000 if number == 2 else 32
        Image.new("RGB", (side, side)).save(tmp_path / "cat" / f"{number}.png", compress_level=1)
    return tmp_path


@pytest.mark.parametrize("api", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (lambda api: Slow(), "Slow"),
        (lambda api: api.Lambda(fetch_record), "fetch_record"),
        (lambda api: api.Compose([api.RandomApply(torch.nn.ModuleList([Slow()]), p=1)]), "Slow"),
        (lambda api: torch.nn.Sequential(Slow()), "Slow"),
    ],
    ids=["plain", "lambda", "nested", "sequential"],
)
def test_a_planted_transform_is_named_first(api, plant, name):
    compose = api.Compose([api.CenterCrop(8), plant(api), api.PILToTensor()])
    dataset = Calling(lambda _: compose(Image.new("RGB", (16, 16))), length=9)
    breakdown = break_down(DataLoader(dataset, batch_size=2), AMPLE_S)
    assert names(breakdown)[0] == name
    assert breakdown.stages[0].where.startswith("test_breakdown.py:") and breakdown.stages[0].waits
    assert breakdown.stages[0].seconds_per_sample >= 0.02
    assert sum(stage.share for stage in breakdown.stages) == pytest.approx(1)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "torchvision"])
def test_a_wrapped_image_folder_has_its_stages_and_paths(images, ours):
    compose = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    folder = ImageFolder(images) if ours else datasets.ImageFolder(images, compose)
    dataset = ConcatDataset([Subset(folder, [0, 1]), Subset(folder, [3] + [2] * 9)])
    breakdown = break_down(DataLoader(dataset, batch_size=2), AMPLE_S)
    assert {"decoding", "RandomResizedCrop"} <= set(names(breakdown))
    assert breakdown.images.cacheable_share > 0 and breakdown.images.decoded_bytes <= 27e6
    assert breakdown.slowest[0].sample == str(images / "cat/2.png")


@pytest.mark.parametrize("function", [fetch_record, count_up], ids=["waiting", "computing"])
def test_the_costliest_function_is_named(function):
    breakdown = break_down(DataLoader(Calling(function, 12), batch_size=4), AMPLE_S)
    assert names(breakdown)[0].endswith(function.__name__)
    assert breakdown.stages[0].waits == (function is fetch_record)
    assert breakdown.median_sample_s >= 0.02


def test_a_library_call_straight_from_getitem_is_named():
    class Copying(Calling):
        def __getitem__(self, index):
            return len(copy.deepcopy([[i] for i in range(10_000)]))

    first = names(break_down(DataLoader(Copying(None, 30)), AMPLE_S))[0]
    assert first.startswith("copy.deepcopy in ") and first.endswith("__getitem__")


@pytest.mark.parametrize("batch_size", [None, 2, 64])
@pytest.mark.parametrize("values", [lambda: range(8), itertools.count], ids=["short", "endless"])
def test_iterables(values, batch_size):
    breakdown = break_down(DataLoader(Stream(values()), batch_size=batch_size), 0.6)
    assert names(breakdown)[0] == "fetch_record"


def test_a_slow_collate_function_is_charged_per_sample():
    loader = DataLoader(TensorDataset(torch.zeros(32)), batch_size=4, collate_fn=fetch_record)
    first = break_down(loader, AMPLE_S).stages[0]
    assert first.part == "collate" and 0.005 <= first.seconds_per_sample < 0.04


def test_a_batched_fetch_is_used_as_the_loader_would():
    class Table(Calling):
        def __getitems__(self, indices):
            return fetch_record(indices)

    breakdown = break_down(DataLoader(Table(None, length=64), batch_size=8), AMPLE_S)
    assert breakdown.stages[0].seconds_per_sample < 0.04
    assert (names(breakdown)[0], breakdown.median_sample_s) == ("fetch_record", None)


def test_a_batched_fetch_may_return_a_ready_made_batch():
    class Columns(Calling):
        def __getitems__(self, indices):
            fetch_record(indices)
            return {"index": torch.tensor(indices)}

    loader = DataLoader(Columns(None, length=64), 8, collate_fn=lambda batch: batch["index"])
    assert names(break_down(loader, AMPLE_S))[0] == "fetch_record"


def test_a_hung_sample_is_cut_short_and_named():
    dataset = Calling(lambda index: time.sleep(3600 * (index == 3)) or 0)
    assert break_down(DataLoader(dataset, batch_size=2), 0.5).slowest[0].sample == "3"


def test_one_sample_is_read_however_little_time_there_is():
    breakdown = break_down(DataLoader(Calling(fetch_record), 4), 0)
    assert [each.sample for each in breakdown.slowest] == ["0"]


def test_an_empty_dataset_has_no_figures():
    assert break_down(DataLoader(Stream([])), 1) == Breakdown()
    assert break_down(DataLoader(Calling(None, length=0)), 1) == Breakdown()


def test_a_dataset_set_up_by_worker_init_fn_works():
    def connect(_worker):
        get_worker_info().dataset.function = fetch_record

    loader = DataLoader(Calling(None, 9), num_workers=1, worker_init_fn=connect)
    assert names(break_down(loader, AMPLE_S))[0] == "fetch_record"
