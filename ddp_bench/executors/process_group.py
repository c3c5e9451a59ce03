"""Making this process a rank of a real process group."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ddp_bench.executors.control_group import FOR_EVER_S, ControlGroup
from ddp_bench.measure.rank import Rank
from ddp_bench.process.heartbeat import Heartbeat


def join(
    store: dist.Store, rank: int, size: int, cuda: bool, scratch: Path, heartbeat: Heartbeat
) -> Rank:
    """It becomes the default group, because that is where users' factories look."""
    device = torch.device("cpu")
    if cuda:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=dist.PrefixStore("default", store),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=FOR_EVER_S),
    )
    return Rank(
        ControlGroup(dist.PrefixStore("ours", store), rank, size), device, scratch, heartbeat
    )
