"""Which loaders keep torch's own iterator, as far as can be told without reading the dataset.

No check can show that a dataset is safe in a worker, or beside a second one. So the script's own
`num_workers` says what its dataset can bear, and only a loader with two or more is resized.
"""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, RandomSampler

from ddp_bench.base import _compat
from ddp_bench.loader.inspection import loaders, wrappers
from ddp_bench.loader.inspection.attributes import shared_handles
from ddp_bench.loader.inspection.generators import own_generators
from ddp_bench.loader.inspection.references import Named
from ddp_bench.loader.safety.state import DatasetState

# These samplers are known by library and class. A subclass may do anything, so it does not count.
# The first only group another sampler's indices, which they hold under the given attribute.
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


def why_not_resizable(loader: loaders.Loader) -> str | None:
    """Why the loader's settings may not change while the job runs, as a sentence."""
    context = loader.multiprocessing_context
    if _compat.has_own_iterator(loader) or hasattr(loader, "state_dict"):
        return why_own_iterator(loader)
    if context and not type(context).__module__.startswith("multiprocessing."):
        return "Its workers are not ordinary processes."
    if loaders.is_stream(loader):
        return "An IterableDataset's samples and their order depend on the number of workers."
    if loader.num_workers < 2:
        return (
            f"With num_workers={loader.num_workers}, nothing shows that its dataset can be read "
            "by several workers at once."
        )
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "A DataPipe is sharded by the number of workers."
    if not getattr(loader, "in_order", True):
        return "With in_order=False, the order of batches depends on the number of workers."
    if loader.timeout:
        return "Whether its timeout is reached depends on the number of workers."
    objects = DatasetState(loader.dataset, loader.collate_fn).objects
    if handles := shared_handles(objects, stream=True):
        return f"The dataset holds something open ({handles[0]}), which its workers share."
    return why_own_generator(objects)


def why_own_generator(objects: Sequence[Named]) -> str | None:
    """A sentence, if one of the dataset's parts is a random generator that torch does not seed."""
    generators = own_generators(objects)
    if not generators:
        return None
    name, _ = generators[0]
    return (
        f"The dataset has a random generator of its own ({name}), so a batch depends on which "
        "worker makes it."
    )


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
