"""Tunes a loader before Accelerate prepares it:  accelerate launch examples/accelerate_job.py"""

import torch
from accelerate import Accelerator
from data import Remote
from torch.utils.data import DataLoader

from ddp_bench.integrations import tune_for_accelerate

if __name__ == "__main__":
    accelerator = Accelerator()
    model = torch.nn.Linear(3 * 32 * 32, 10)
    optimizer = torch.optim.Adam(model.parameters())

    loader = DataLoader(Remote(), batch_size=64, shuffle=True)
    loader = tune_for_accelerate(loader, accelerator, step_time="26ms")
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(images.flatten(1)), labels))
        optimizer.step()
    accelerator.print(f"Trained with num_workers={loader.num_workers}")
