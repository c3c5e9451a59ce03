"""An unmodified script for two ranks, of which the second loads more slowly. Both decode the
same five images."""

import io
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Slow(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        time.sleep(0.02 + 0.05 * int(os.environ["RANK"]))
        Image.new("L", (8, 8), index % 5).save(file := io.BytesIO(), "PNG")
        assert Image.open(file).getpixel((0, 0)) == index % 5
        return index, os.getpid()


multiprocessing.set_start_method("fork")  # it has no __main__ guard, which Python 3.14 would need
dist.init_process_group("gloo")
dataset = Slow()
sampler, rows = DistributedSampler(dataset), []
for index, pid in DataLoader(dataset, sampler=sampler):
    time.sleep(0.01)
    dist.all_reduce(torch.zeros(1))
    rows.append((index.item(), pid.item()))
seen = {
    "in_order": [row[0] for row in rows] == list(sampler),
    "pids": len({row[1] for row in rows}),
}
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
