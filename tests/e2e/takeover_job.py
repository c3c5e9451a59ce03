"""A training script that leaves a checkpoint wherever it can. Its argument chooses the launcher."""

import atexit
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

SAMPLE_S = 0.005


class Rows:
    def __len__(self):
        return 17

    def __getitem__(self, index):
        time.sleep(SAMPLE_S)
        return torch.tensor([float(index)])


def save(*_):
    Path(os.environ["CHECKPOINT"]).touch()


def plain(rank=None):
    """Under torchrun, or forked by `torch.multiprocessing` with a port that the script fixes."""
    address = {"init_method": f"tcp://127.0.0.1:{os.environ.get('PORT')}", "world_size": 2}
    dist.init_process_group("gloo", **({} if rank is None else {**address, "rank": rank}))
    signal.signal(signal.SIGTERM, save)
    data = Rows()
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    next(iter(DataLoader(data)))
    try:
        for _ in loader:
            save()
    finally:
        save()


def spawned():
    torch.multiprocessing.start_processes(plain, nprocs=2, start_method="fork")


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            save()
            return self.layer(batch).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", **quiet)
    first = DataLoader(Rows(), 2)
    second = DataLoader(Rows(), 4)
    trainer.fit(Model(), first, second)


if __name__ == "__main__":
    atexit.register(save)
    try:
        globals()[sys.argv[1]]()
    finally:
        save()
