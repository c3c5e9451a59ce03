"""`autotune` for Lightning, the Hugging Face `Trainer` and Accelerate.

Each framework splits a loader among ranks after it has left the user's hands. These tune the
loader as it will then be. Call them on every rank; further arguments go to `autotune`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from ddp_bench.base import _compat
from ddp_bench.base.errors import UserError
from ddp_bench.base.records.run import Notice
from ddp_bench.commands.api.autotune import autotune, can_measure, tune_request
from ddp_bench.loader.inspection import loaders, wrappers
from ddp_bench.trials.engine.request import TuningRequest

__all__ = ["tune_for_accelerate", "tune_for_lightning", "tune_trainer"]


def tune_for_lightning(loader: DataLoader[Any], trainer: Any, **arguments: Any) -> DataLoader[Any]:
    """Tunes a loader as Lightning will split it among the ranks. Call it in `train_dataloader`.

    Args:
        loader: The DataLoader that you would have returned.
        trainer: The Lightning Trainer, which is `self.trainer` there.
        **arguments: Further arguments of `autotune`, such as `step_time`.

    Returns:
        The same loader, with its arguments set. Its `tuning_report` is the evidence.

    Raises:
        ValueError: An argument is wrong.
        RuntimeError: The data cannot be read, or another rank has failed.
    """
    split = _inner_loader(loader)
    if (
        _compat.lightning_adds_sampler(trainer)
        and split is loader  # Lightning does not look into a wrapper
        and not loaders.is_stream(loader)
        and not isinstance(loader.sampler, DistributedSampler)
    ):
        split = _with_distributed_sampler(loader, trainer.distributed_sampler_kwargs)
    return _apply(loader, autotune(split, **arguments))


def tune_for_accelerate(
    loader: DataLoader[Any], accelerator: Any, **arguments: Any
) -> DataLoader[Any]:
    """Tunes a loader as `accelerator.prepare` will split it among the ranks.

    Where rank 0 reads an IterableDataset for all ranks, it is measured alone, without the sending.

    Args:
        loader: A DataLoader, before or after `prepare`.
        accelerator: The job's Accelerator.
        **arguments: Further arguments of `autotune`, such as `step_time`.

    Returns:
        The same loader, with its arguments set. Its `tuning_report` is the evidence.

    Raises:
        ValueError: An argument is wrong.
        RuntimeError: The data cannot be read, or another rank has failed.
    """
    return _apply(loader, autotune(_as_prepared(loader, accelerator), **arguments))


def tune_trainer(trainer: Any, **arguments: Any) -> dict[str, Any]:
    """Sets a Hugging Face Trainer's `dataloader_*` arguments. Call it before `trainer.train()`.

    Args:
        trainer: The Trainer, whose own dataset, sampler and collator are measured.
        **arguments: Further arguments of `autotune`. `step_time` is that of one batch, and not of
            a whole accumulation window.

    Returns:
        The dict that `autotune` returns, with the evidence as `report`.

    Raises:
        ValueError: An argument is wrong.
        RuntimeError: The data cannot be read, or another rank has failed.
    """
    with (
        patch.object(trainer.accelerator, "prepare", lambda loader: loader),
        patch.object(trainer, _compat.TRAINER_EVAL_LOADERS, {}, create=True),
    ):
        loader = trainer.get_train_dataloader()
        held, notices = _limits_of_evaluation(trainer) if can_measure() else ({}, [])
    how = {name: arguments.pop(name) for name in ("budget", "group", "cache") if name in arguments}

    def request() -> TuningRequest:
        asked = TuningRequest.of(_as_prepared(loader, trainer.accelerator), **arguments)
        window = trainer.args.gradient_accumulation_steps  # it fetches these batches at once
        return replace(asked.holding({**held, **asked.fixed}), fetch_batches=window)

    found = tune_request(request, notices, **how)
    for name, value in found.items():
        setattr(trainer.args, f"dataloader_{name}", value)
    return found


def _limits_of_evaluation(trainer: Any) -> tuple[dict[str, Any], list[Notice]]:
    """A Trainer has one set of arguments for all its loaders, so they must suit each."""
    from ddp_bench.loader.safety.safe_limits import safe_limits

    data = trainer.eval_dataset
    # None stands for the only evaluation dataset, where there is no dict of them.
    names = list(data) if isinstance(data, dict) else [None]
    if data is None:
        names = []
    held, reason = safe_limits([trainer.get_eval_dataloader(name) for name in names])
    shown = ", ".join(f"{name}={value}" for name, value in held.items())
    message = f"The evaluation data gets the same arguments, and needs {shown}. {reason}"
    return held, [Notice(kind="evaluation", message=message)] if held else []


def _with_distributed_sampler(loader: DataLoader[Any], ranks: dict[str, Any]) -> DataLoader[Any]:
    """A copy of the loader with the sampler that Lightning will give it."""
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


def _as_prepared(loader: DataLoader[Any], accelerator: Any) -> Any:
    """The loader as `accelerator.prepare` will make it.

    `prepare` itself is not called for a map-style dataset, since it would change the user's sampler
    and draw from the global generator.
    """
    from accelerate.data_loader import BatchSamplerShard, prepare_data_loader

    ranks = accelerator.num_processes
    rank = accelerator.process_index
    if _inner_loader(loader) is not loader or wrappers.why_fixed(loader) or ranks == 1:
        return loader
    if loaders.is_stream(loader) or accelerator.dispatch_batches:
        return prepare_data_loader(
            loader,
            accelerator.device,
            ranks,
            rank,
            split_batches=accelerator.split_batches,
            put_on_device=accelerator.device_placement,
            dispatch_batches=accelerator.dispatch_batches,
        )
    if loader.batch_sampler is None:
        return loaders.with_index_sampler(loader, _EveryNth(loader.sampler, ranks, rank))
    shard = BatchSamplerShard(loader.batch_sampler, ranks, rank, accelerator.split_batches)
    return loaders.with_index_sampler(loader, shard)


class _EveryNth:
    """A rank's share of any sampler, the same length on all."""

    def __init__(self, sampler: Any, num_replicas: int, rank: int) -> None:
        self._sampler = sampler
        self._ranks = num_replicas
        self._rank = rank

    def __len__(self) -> int:
        return len(self._sampler) // self._ranks

    def __iter__(self) -> Iterator[Any]:
        for position, item in enumerate(self._sampler):
            turn = position % self._ranks
            if turn == self._rank:
                own = item
            if turn == self._ranks - 1:  # every rank has got one in this round
                yield own


def _inner_loader(loader: Any) -> DataLoader[Any]:
    if not isinstance(inner := wrappers.unwrap(loader), DataLoader):
        raise UserError(f"This tunes a DataLoader, not {type(loader).__name__}: pass each in turn.")
    return inner


def _apply(loader: DataLoader[Any], found: Any) -> DataLoader[Any]:
    """Sets the tuned arguments on the user's own loader, and returns it."""
    inner = _inner_loader(loader)
    vars(loader)["tuning_report"] = found.report
    if wrappers.why_fixed(inner):
        return loader
    _compat.stop_persistent_workers(inner)
    vars(inner).update(found)  # setattr refuses persistent_workers
    if "__pl_saved_args" in vars(inner):
        # Lightning will build it again from its first arguments, and then replay this record.
        record = vars(inner).setdefault("__pl_attrs_record", [])
        record += [(change, object.__setattr__) for change in found.items()]
    return loader
