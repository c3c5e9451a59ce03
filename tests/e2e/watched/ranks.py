"""A DDP job whose rank 1 has slow storage. It spawns its ranks unless a launcher has."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Slow(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.05 * dist.get_rank())
        return torch.ones(4)


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    loader = DataLoader(Slow(), batch_size=2, sampler=DistributedSampler(Slow()))
    model = torch.nn.Linear(4, 1)
    try:
        for batch in loader:
            model(batch).sum().backward()
            dist.all_reduce(model.weight.grad)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__" and "RANK" in os.environ:
    train(int(os.environ["RANK"]), sys.argv[1])
elif __name__ == "__main__":
    torch.multiprocessing.spawn(train, sys.argv[1:], nprocs=2)
