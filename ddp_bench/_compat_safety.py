"""Private names of torch that the dataset probe uses. See `_compat.py`."""

from __future__ import annotations

from typing import Any

PRIVATE_NAMES = {
    "torch._C": ("_set_deterministic_algorithms",),
    "torch.utils.data._utils.worker": ("WorkerInfo",),
    "torch.utils.data.dataloader": ("_BaseDataLoaderIter",),
}

# Where a Hugging Face Trainer keeps its evaluation loaders when their workers are persistent.
TRAINER_EVAL_LOADERS = "_eval_dataloaders"


def worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> Any:
    """What `get_worker_info()` returns in such a worker."""
    from torch.utils.data._utils.worker import WorkerInfo

    return WorkerInfo(id=worker, num_workers=num_workers, seed=seed, dataset=dataset)


def is_loader_iterator(value: object) -> bool:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    return isinstance(value, _BaseDataLoaderIter)


def fill_empty_tensors() -> None:
    """Has `torch.empty` and its kin return a constant. `torch.use_deterministic_algorithms` would
    also import the compiler, which takes a second."""
    import torch

    torch._C._set_deterministic_algorithms(True, warn_only=True)
