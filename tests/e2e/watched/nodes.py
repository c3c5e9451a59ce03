"""A DDP job whose last rank has slow storage, under torchrun, srun or mpirun. It times itself.

Usage: nodes.py STEPS [plain | no-destroy | stalls]
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group
from torch.utils.data import DataLoader, Dataset

STEPS, KIND = int(sys.argv[1]), (sys.argv[2:] or ["plain"])[0]
NAMES = ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")
NAMES += (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),)
RANK, SIZE = next((int(os.environ[a]), int(os.environ[b])) for a, b in NAMES if a in os.environ)


class Rows(Dataset):
    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        if RANK == SIZE - 1:
            time.sleep(0.6 * (index % 100 == 99) if KIND == "stalls" else 0.015)
        return torch.ones(4)


if __name__ == "__main__":
    dist.init_process_group("gloo", rank=RANK, world_size=SIZE)
    model = torch.nn.Linear(4, 1)
    loader = DataLoader(Rows(), batch_size=4, num_workers=1, multiprocessing_context="fork")
    dist.barrier()
    began = time.monotonic()
    for batch in loader:
        model(batch).sum().backward()
        dist.all_reduce(model.weight.grad)
        time.sleep(0.01)
    if not RANK:
        print(4 * STEPS * SIZE / (time.monotonic() - began))
    dist.barrier()  # the ranks' workers may have taken different times to stop
    if KIND != "no-destroy":
        destroy_process_group()
