import multiprocessing
import random

import pytest
from torch.utils.data import Dataset, Subset

from ddp_bench.loader.inspection.references import reachable
from ddp_bench.loader.safety import mutability


class Plain(Dataset):
    def __init__(self, transform=None):
        self.order, self.file, self.transform = [2, 1], None, transform

    def open(self):
        self.file = "opened on first use"

    def labels(self):
        return self.order

    def __getitem__(self, index):
        self.open()
        return self.order[index]


class Switched(Plain):
    def close_mosaic(self):
        self.mosaic = False
        return self


class Reshuffled(Plain):
    def reshuffle(self):
        random.shuffle(self.order)


class Resize:
    __slots__ = ("_size",)

    def __init__(self):
        self._size = 1

    size = property(lambda self: self._size)

    @size.setter
    def size(self, size):
        self._size = size


class SharedEpoch(Plain):
    def __init__(self):
        self.epoch = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch.value = epoch


def found(check, dataset):
    return check(list(reachable([("dataset", dataset)])))


@pytest.mark.parametrize(
    ("dataset", "sign"),
    [
        (Plain(), None),
        (SharedEpoch(), None),
        (Subset(Switched(), [0]), "Switched.close_mosaic"),
        (Reshuffled(), "Reshuffled.reshuffle"),
        (Plain([Resize()]), "Resize.size (a setter)"),
    ],
)
def test_methods_that_change_a_dataset(dataset, sign):
    assert found(mutability.mutating_method, dataset) == sign


def test_a_script_that_later_assigns_to_the_dataset():
    dataset = Plain()
    assert found(mutability.assignment, dataset) == "the script assigns to dataset.order"
    dataset.order = [1, 2]


def test_a_public_flag_is_a_weak_sign():
    assert found(mutability.switch, Plain()) is None
    assert found(mutability.switch, Plain(transform=True)) == "dataset.transform"
