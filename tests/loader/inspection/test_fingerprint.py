import logging
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from ddp_bench.loader.inspection.fingerprint import fingerprint


class Holder:
    def __init__(self, **held):
        vars(self).update(held)


class Slotted:
    __slots__ = ("size", "unset")

    def __init__(self, size):
        self.size = size


def through_a_module(number):
    module = types.ModuleType("helpers")
    module.__file__ = "/project/helpers.py"
    exec(f"def decode(x): return x * {number}", vars(module))
    return eval("lambda x: helpers.decode(x)", {"helpers": module})


@pytest.mark.parametrize(
    "build",
    [
        lambda number: Holder(training=number > 1),
        lambda number: Holder(epoch=number),
        lambda number: Holder(generator=[sorted, reversed][number - 1]),
        lambda number: Holder(size=np.array([number, 224])),
        lambda number: Holder(size=torch.tensor([number, 224])),
        lambda number: Holder(options={f"key {number}": 0}),
        Slotted,
        through_a_module,
    ],
)
def test_what_can_change_the_cost_changes_the_key(build):
    assert fingerprint(build(1)) == fingerprint(build(1)) != fingerprint(build(2))


def test_what_differs_from_run_to_run_does_not():
    def build(run):
        logger = logging.getLogger(f"test_fingerprint.{run}")
        logger.addHandler(logging.StreamHandler(sys.stderr))
        sampler = DistributedSampler(range(4), 1, 0, seed=run)
        sampler.set_epoch(run)
        generators = np.random.RandomState(run), torch.Generator().manual_seed(run)
        return Holder(
            log=logger, sampler=sampler, own=generators, thread=threading.Thread(), pid=os.getpid()
        )

    assert fingerprint(build(1)) == fingerprint(build(2))
