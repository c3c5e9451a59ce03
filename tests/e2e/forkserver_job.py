"""An unmodified script with no workers, under the start method that Python 3.14 has by default."""

import io
import json
import logging
import multiprocessing
import os
import time

import torch
from torch.utils.data import DataLoader

BRIGHTNESS = 0
LOG = io.StringIO()


class Images:
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((3, 128, 128), float(index + BRIGHTNESS)), index, os.getpid()


def train(loader):
    """Until a worker has made a batch, or the tuner has said that none will."""
    right, in_workers, began = True, False, time.monotonic()
    for images, indices, pids in loader:
        right &= images[:, -1, -1, -1].tolist() == (indices + BRIGHTNESS).tolist()
        in_workers |= int(pids[0]) != os.getpid()
        time.sleep(0.02)
        if in_workers or "stays at 0" in LOG.getvalue() or time.monotonic() > began + 90:
            break
    return {"right": right, "in_workers": in_workers, "log": LOG.getvalue()}


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch"])
    logging.basicConfig(stream=LOG)
    seen = {"as imported": train(DataLoader(Images(), 4))}
    BRIGHTNESS = 7
    seen["set in main"] = train(DataLoader(Images(), 4))
    print(json.dumps(seen))
