"""A job with too few workers for its slow storage. It knows nothing of ddp-bench.

ddp-bench run --tune -- python examples/remote_job.py
"""

import time

import torch
from data import Remote
from torch.utils.data import DataLoader

if __name__ == "__main__":
    model = torch.nn.Linear(3 * 32 * 32, 10)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(Remote(), batch_size=32, shuffle=True, num_workers=2)
    for _epoch in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
            optimizer.step()
            time.sleep(0.012)  # stands for the time on a GPU
