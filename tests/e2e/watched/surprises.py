"""Jobs whose trouble is easily taken for something else. The argument chooses one."""

import datetime
import hashlib
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=0.0)


def step():
    weight.sum().backward()
    optimizer.step()
    time.sleep(0.002)


class Calling(Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 80

    def __getitem__(self, index):
        self.function()
        return index


def work_in_a_thread():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(hashlib.pbkdf2_hmac, "sha256", b"", b"", 60_000).result()


def work_in_a_child():
    subprocess.run(["sh", "-c", "i=0; while [ $i -lt 15000 ]; do i=$((i+1)); done"], check=True)


class WithLargeState(IterableDataset):
    def __iter__(self):
        return iter(range(40))

    def state_dict(self):
        return {"seen": [(number, time.time()) for number in range(60_000)]}

    def load_state_dict(self, state):
        pass


class Mixing(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            time.sleep(0.04)  # mixes
            yield batch


def causes():
    from torchdata.stateful_dataloader import StatefulDataLoader

    for loader in (
        DataLoader(Calling(work_in_a_thread), 2, num_workers=1),  # thread
        DataLoader(Calling(work_in_a_child), 2, num_workers=1),  # child
        DataLoader(Calling(lambda: time.sleep(0.03)), 2, num_workers=1),  # remote
        StatefulDataLoader(WithLargeState(), num_workers=1),  # snapshot
        Mixing(range(40), num_workers=1),  # subclass
    ):
        for _ in loader:
            step()


def replayed_graph():
    step()  # the captured step; a replay calls no optimizer
    for _ in DataLoader(range(50), shuffle=True):
        time.sleep(0.01)


def uneven_ranks():
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for _ in DataLoader(range(60 - 10 * torch.distributed.get_rank())):
        step()
        torch.distributed.all_reduce(torch.ones(1))
        time.sleep(0.02)


multiprocessing.set_start_method("fork")
globals()[sys.argv[1]]()
