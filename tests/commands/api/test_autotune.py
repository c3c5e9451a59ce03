import gc
import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from ddp_bench import autotune
from tests.e2e.faults import Items, Picklable, Stream

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("few_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
QUICK = {"batch_size": 4, "step_time": 0.01, "cache": False}


class Noisy(Dataset):
    """Waits, so that workers help on any machine, and draws on every generator."""

    def __init__(self, wait=0.01):
        self.wait, self.reads, self.transform = wait, 0, Picklable(lambda x: x + random.random())

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.reads += 1
        time.sleep(self.wait)
        return self.transform(torch.rand(3) + float(np.random.rand()))


def process_state():
    gc.collect()  # what earlier tests left
    here, handlers = psutil.Process(), list(map(signal.getsignal, signal.Signals))
    shm = {region.path for region in here.memory_maps() if region.path.startswith("/dev/shm")}
    return here.num_fds(), here.children(), shm, handlers, torch.get_num_threads(), dict(os.environ)


def losses(tuned, settings=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    data, model = Noisy(), torch.nn.Linear(3, 1)
    sampler, generator = DistributedSampler(data, 1, 0), torch.Generator().manual_seed(1)
    sampler.set_epoch(7)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = torch.dropout(model(batch), 0.5, True).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    batching = {"batch_size": 4, "sampler": sampler, "generator": generator}
    if tuned:
        step_of = {"step": step, "restore": (model, optimizer)} if tuned == "step" else {}
        settings = autotune(data, cache=False, budget=20, **batching, **step_of)
        assert (data.reads, sampler.epoch) == (0, 7)
    return settings, [step(batch) for batch in DataLoader(data, **batching, **settings)]


@pytest.mark.parametrize("how", ["step", "no step"])
def test_training_is_bit_identical_with_and_without_it(how):
    settings, with_it = losses(how)
    assert settings["num_workers"] > 0
    assert losses(None, dict(settings))[1] == with_it


def test_it_leaves_no_process_descriptor_or_shared_memory():
    before = process_state()
    autotune(Noisy(), **QUICK)
    assert process_state() == before


def test_held_and_other_arguments_stay_valid():
    found = autotune(Items(), timeout=30, prefetch_factor=3, **QUICK)
    assert found["prefetch_factor"] == 3
    assert len(list(DataLoader(Items(), batch_size=4, timeout=30, **found))) == 16


def test_max_memory_is_kept():
    assert autotune(Noisy(), max_memory="1MB", **QUICK)["num_workers"] == 0


def test_a_stream_that_is_not_sharded_gets_no_second_worker():
    found = autotune(Stream(200, sharded=False), batch_size=16, step_time=0.002, cache=False)
    assert found["num_workers"] <= 1
    assert "unsafe" in {trial.status for trial in found.report.trials}


def test_a_stream_with_an_open_file_is_not_touched(tmp_path):
    class Lines(IterableDataset):
        def __iter__(self):
            return iter(self.file)

    (tmp_path / "lines").write_text("line\n" * 10_000)
    data = Lines()
    with (tmp_path / "lines").open() as data.file:
        found = autotune(DataLoader(data, batch_size=4, num_workers=1), cache=False)
        assert len(list(data)) == 10_000
    assert found["num_workers"] == 1
    assert "not_probed" in [warning.kind for warning in found.report.warnings]


def test_workers_that_would_share_a_file_position_are_unsafe(tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(64)))
    with (tmp_path / "records").open("rb", buffering=0) as file:
        data = Items(read=lambda index: (file.seek(index), time.sleep(0.005), file.read(1)))
        found = autotune(data, **QUICK)
        assert file.tell() == 0
    assert found["num_workers"] == 0


def test_when_nothing_arrives_within_the_budget_it_says_so():
    found = autotune(Items(read=lambda index: time.sleep(3600)), budget=4, **QUICK)
    assert found["num_workers"] == 0
    assert found.report.warnings[0].kind == "budget"
    assert found.report.recommendations[0].samples_per_s is None


def test_the_datasets_own_error_is_passed_on():
    with pytest.raises(RuntimeError, match="KeyError: 'label'"):
        autotune(Items(read=lambda index: {}["label"]), **QUICK)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"step": print, "step_time": 1}, "exclude each other"),
        ({"step": 0.1}, "step_time"),
        ({"step_cpu": 0.1}, "give step_time too"),
        ({"step_time": 0.1, "step_cpu": 0.2}, "from 0 to step_time"),
        ({"budget": 0}, "budget"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": 0, "timeout": 5}, "needs workers"),
        ({"batchsize": 4}, "batchsize"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        autotune(Items(), **arguments)
