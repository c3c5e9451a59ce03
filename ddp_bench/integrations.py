"""`autotune` for Lightning, the Hugging Face `Trainer` and Accelerate.

Each framework splits a loader among ranks after it has left the user's hands. These tune the
loader as it will then be. Call them on every rank; further arguments go to `autotune`.
"""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from ddp_bench.api.autotune import autotune
from ddp_bench.data import loaders
from ddp_bench.engine.request import TuningRequest
from ddp_bench.errors import UserError

__all__ = ["tune_for_accelerate", "tune_for_lightning", "tune_trainer"]


def tune_for_lightning(loader: DataLoader[Any], trainer: Any, **arguments: Any) -> DataLoader[Any]:
    """In `train_dataloader`: `return tune_for_lightning(DataLoader(...), self.trainer)`.

    Sets the loader's arguments and returns it. The evidence is its `tuning_report`.
    """
    _check(loader)
    connector = getattr(trainer, "_accelerator_connector", None)
    adds_sampler = connector and connector.use_distributed_sampler and connector.is_distributed
    split = loader
    if (
        adds_sampler
        and not loaders.is_stream(loader)
        and not isinstance(loader.sampler, DistributedSampler)
    ):
        split = _with_distributed_sampler(loader, trainer.distributed_sampler_kwargs)
    return _settle(loader, autotune(split, **arguments))


def tune_for_accelerate(
    loader: DataLoader[Any], accelerator: Any, **arguments: Any
) -> DataLoader[Any]:
    """`accelerator.prepare(tune_for_accelerate(DataLoader(...), accelerator))`.

    Sets the loader's arguments and returns it. The evidence is its `tuning_report`.
    """
    return _settle(loader, _tune_sharded(loader, accelerator, arguments))


def tune_trainer(trainer: Any, **arguments: Any) -> dict[str, Any]:
    """Sets a Hugging Face `Trainer`'s `dataloader_*` arguments, from its own dataset, sampler and
    collator. Returns what `autotune` does."""
    with patch.object(trainer.accelerator, "prepare", lambda loader: loader):
        loader = trainer.get_train_dataloader()
    found: dict[str, Any] = _tune_sharded(loader, trainer.accelerator, arguments)
    for name, value in found.items():
        setattr(trainer.args, f"dataloader_{name}", value)
    return found


def _with_distributed_sampler(loader: DataLoader[Any], ranks: dict[str, Any]) -> DataLoader[Any]:
    plain = isinstance(loader.sampler, RandomSampler | SequentialSampler)
    if plain:
        sampler: Any = DistributedSampler(loader.dataset, **ranks)
    else:
        sampler = _EveryNth(loader.sampler, **ranks)
    if loader.batch_size is not None:
        sampler = BatchSampler(sampler, loader.batch_size, loader.drop_last)
    elif loader.batch_sampler is not None:
        sampler = _EveryNth(loader.batch_sampler, **ranks)
    return loaders.with_index_sampler(loader, sampler)


def _tune_sharded(loader: DataLoader[Any], accelerator: Any, arguments: dict[str, Any]) -> Any:
    from accelerate.data_loader import BatchSamplerShard

    _check(loader)
    ranks, rank = accelerator.num_processes, accelerator.process_index
    if ranks > 1 and not loaders.is_stream(loader):
        shard = (
            _EveryNth(loader.sampler, ranks, rank)
            if loader.batch_sampler is None
            else BatchSamplerShard(loader.batch_sampler, ranks, rank, accelerator.split_batches)
        )
        loader = loaders.with_index_sampler(loader, shard)
    elif arguments.get("step_time") is not None and not accelerator.split_batches:
        # For each step, a stream's reader goes through a batch for every rank.
        step_s = TuningRequest.seconds(arguments["step_time"], "step_time") / ranks
        arguments = {**arguments, "step_time": step_s}
    return autotune(loader, **arguments)


class _EveryNth:
    """A rank's share of any sampler, the same length on all."""

    def __init__(self, sampler: Any, num_replicas: int, rank: int) -> None:
        self._sampler, self._ranks, self._rank = sampler, num_replicas, rank

    def __len__(self) -> int:
        return len(self._sampler) // self._ranks

    def __iter__(self) -> Iterator[Any]:
        return (
            each[self._rank] for each in zip(*[iter(self._sampler)] * self._ranks, strict=False)
        )


def _check(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise UserError(f"This tunes a DataLoader, not {type(loader).__name__}: pass each in turn.")


def _settle(loader: DataLoader[Any], found: Any) -> DataLoader[Any]:
    loaders.stop_workers(loader)
    vars(loader).update(found, tuning_report=found.report)  # setattr refuses persistent_workers
    if "__pl_saved_args" in vars(loader):
        # Lightning will build it again from its first arguments, and then replay this record.
        record = vars(loader).setdefault("__pl_attrs_record", [])
        record += [(change, object.__setattr__) for change in found.items()]
    return loader
