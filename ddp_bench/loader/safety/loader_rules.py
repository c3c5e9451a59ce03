"""Which loaders keep torch's own iterator, as far as can be told without reading the dataset."""

import threading
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, RandomSampler

from ddp_bench.base import _compat
from ddp_bench.base.process.starting import script_survives_import
from ddp_bench.loader.inspection import loaders, wrappers

OTHER_THREAD = "A background thread reads it, and workers would start beside a running step."

# By library and class. A subclass may do anything, so it does not count.
_BATCHING = {"torch.BatchSampler": "sampler", "accelerate.BatchSamplerShard": "batch_sampler"}
_FIXED_ORDER = {
    "builtins.range",
    "builtins.tuple",
    "torch.SequentialSampler",
    "torch.RandomSampler",
    "torch.SubsetRandomSampler",
    "torch.WeightedRandomSampler",
    "torch.DistributedSampler",
    "accelerate.SeedableRandomSampler",
    "transformers.LengthGroupedSampler",
    "timm.OrderedDistributedSampler",
    "timm.RepeatAugSampler",
    "ddp_bench.DistributedBlockSampler",
    "ddp_bench.DistributedBucketSampler",
    "ddp_bench.DistributedExactSampler",
    "ddp_bench.DistributedWeightedSampler",
}


def why_own_iterator(loader: loaders.Loader) -> str | None:
    """For a loader that does not ask torch for an iterator at each epoch: why it is left alone."""
    if _compat.has_own_iterator(loader) or hasattr(loader, "state_dict"):
        return (
            f"{type(loader).__name__} has an iterator or saved state of its own, which may fit "
            "only these settings."
        )
    return wrappers.why_fixed(loader)


def why_stock(loader: loaders.Loader) -> str | None:
    """Why no setting may be changed while the job runs, as a sentence."""
    context = loader.multiprocessing_context
    if _compat.has_own_iterator(loader) or hasattr(loader, "state_dict"):
        return why_own_iterator(loader)
    if context and not type(context).__module__.startswith("multiprocessing."):
        return "Its workers are not ordinary processes."
    if loaders.is_stream(loader):
        return "A stream's samples and their order depend on the number of workers."
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "A DataPipe is sharded by the number of workers."
    if not getattr(loader, "in_order", True):
        return "With in_order=False, the order of batches depends on the number of workers."
    if loader.timeout:
        return "Whether its timeout is reached depends on the number of workers."
    return None if loader.num_workers else _why_no_workers(loader)


def _why_no_workers(loader: loaders.Loader) -> str | None:
    sampler, method = _compat.index_sampler(loader), loaders.start_method(loader)
    if not fixes_order_at_start(sampler):
        return (
            f"Its sampler ({type(sampler_chain(sampler)[-1]).__name__}) may depend on the steps, "
            "and workers would draw from it early."
        )
    if threading.current_thread() is not threading.main_thread():
        return OTHER_THREAD
    if method != "fork" and not script_survives_import():
        return (
            f"Workers would start by {method}, and run the script again. Put its training under "
            'if __name__ == "__main__":.'
        )
    return None


def fixes_order_at_start(sampler: Any) -> bool:
    """Whether its first draw decides the whole epoch, so that later ones may be made early."""
    inner = sampler_chain(sampler)[-1]
    if _class_name(inner) not in _FIXED_ORDER:
        return False
    if isinstance(inner, RandomSampler) and inner.generator is not None:
        return not inner.replacement and inner.num_samples <= len(inner.data_source)
    return True


def sampler_chain(sampler: Any) -> list[Any]:
    """The sampler, and those that it only groups into batches."""
    chain = [sampler]
    while attribute := _BATCHING.get(_class_name(chain[-1])):
        chain.append(getattr(chain[-1], attribute))
    return chain


def _class_name(thing: Any) -> str:
    return f"{type(thing).__module__.partition('.')[0]}.{type(thing).__name__}"
