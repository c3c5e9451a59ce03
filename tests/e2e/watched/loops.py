"""One process with many kinds of loader. It prints a digest of all its losses."""

import hashlib
import itertools
import multiprocessing
import random
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

multiprocessing.set_start_method("fork")  # it has no __main__ guard, which Python 3.14 would need


class Noisy(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.rand(4) + random.random() + index / 100


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) for _ in range(42))


class Endless(DataLoader):
    """Keeps one iterator for all epochs, as timm's MultiEpochsDataLoader does."""

    def __init__(self, dataset):
        batches = list(torch.arange(len(dataset)).view(-1, 4).tolist()) * 100
        super().__init__(dataset, batch_sampler=batches, num_workers=1)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from itertools.islice(self.iterator, 10)


def build(length, **arguments):
    return DataLoader(Noisy(length), batch_size=4, **arguments)  # helper


torch.manual_seed(0)
random.seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
digest = hashlib.sha256()


def train(batches, pause_at=None):
    for number, batch in enumerate(batches):
        loss = (model(batch) - torch.rand(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        digest.update(loss.detach().numpy().tobytes())
        time.sleep(1.5 if number == pause_at else 0.002)


main = build(122, shuffle=True, num_workers=2, persistent_workers=True)  # main
validation = build(20)  # validation
endless = Endless(Noisy(40))  # endless
stream = DataLoader(Stream(), batch_size=4, num_workers=1)  # stream
stateful = StatefulDataLoader(Noisy(40), batch_size=4, shuffle=True, num_workers=1)  # stateful
next(iter(main))
for epoch in range(2):
    train(main, pause_at=20 if epoch else None)
    for batch in validation:
        digest.update(model(batch).detach().numpy().tobytes())
    train(endless)
    train(stream)
    train(DataLoader(Noisy(40), batch_size=8))  # rebuilt
train(itertools.islice(stateful, 4))
stateful.load_state_dict(stateful.state_dict())
train(stateful)

iterator = iter(main)
print(digest.hexdigest(), len(iterator), iterator.__class__.__name__, sys.stdin.read())
sys.exit(7)
