import ctypes
import multiprocessing
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ddp_bench.loader.safety.state import DatasetState

SIZE = 1


class Slotted:
    __slots__ = ("value",)


class Images:
    level = 0

    def __init__(self):
        self.paths = [Path("folder", str(number)) for number in range(1000)]
        self.options, self.slotted = SimpleNamespace(sizes=[1, 2], rate=0.5), Slotted()
        self.array, self.model = np.zeros(10**4), torch.nn.Linear(200, 200)
        self.epoch, self._private = multiprocessing.RawValue(ctypes.c_int), {"a": 1}

    def __getitem__(self, index):
        return str(self.paths[index]), SIZE, random.gauss(0, 1)


EDITS = {
    "an attribute": lambda data: setattr(data.options, "rate", 0.25),
    "one that hides the class's": lambda data: setattr(data, "level", 1),
    "a slot": lambda data: setattr(data.slotted, "value", 1),
    "a short list": lambda data: data.options.sizes.reverse(),
    "a private dict": lambda data: data._private.update(a=2),
    "a long list's length": lambda data: data.paths.pop(),
    "a long list's order": lambda data: data.paths.reverse(),
    "an array": lambda data: data.array.fill(1),
    "a weight": lambda data: data.model.weight.detach()[-1].zero_(),
    "a module's mode": lambda data: data.model.eval(),
    "a shared value": lambda data: setattr(data.epoch, "value", 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen(edit):
    state = DatasetState(dataset := Images(), None)
    EDITS[edit](dataset)
    assert state.first_change()


@pytest.mark.parametrize(("owner", "name"), [(Images, "level"), (None, "SIZE")])
def test_a_class_attribute_and_a_global_are_seen_too(owner, name, monkeypatch):
    state = DatasetState(Images(), None)
    monkeypatch.setattr(owner, name, 7) if owner else monkeypatch.setitem(globals(), name, 7)
    assert state.first_change()


def test_reading_and_an_equal_value_are_no_edits():
    state = DatasetState(dataset := Images(), None)
    dataset[0]
    dataset.options.rate = 1 / 2.0 + len(dataset.paths) * 0
    assert not state.first_change()
