"""This process's place in its job."""

import os

import torch.distributed as dist


def rank_and_world_size() -> tuple[int, int]:
    """From the process group, or before there is one from torchrun's variables."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
