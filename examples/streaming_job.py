"""A job that streams its data, and can resume in mid-epoch. It knows nothing of ddp-bench.

ddp-bench run -- python examples/streaming_job.py
"""

import time

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader


class Records(IterableDataset):
    """Each worker reads its own share of the records, and remembers how far it has come."""

    def __init__(self):
        self.done = 0

    def __iter__(self):
        worker = get_worker_info()
        share = range(worker.id, 800, worker.num_workers) if worker else range(800)
        for number in share[self.done :]:
            time.sleep(0.005)  # stands for a request to an object store
            self.done += 1
            yield torch.full((16,), number / 800)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


if __name__ == "__main__":
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.Adam(model.parameters())
    loader = StatefulDataLoader(Records(), batch_size=8, num_workers=1)
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(0.01)  # stands for the time on a GPU
