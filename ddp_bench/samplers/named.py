"""The samplers that `--sampler` names."""

from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, Subset

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import SamplerName
from ddp_bench.samplers.base import per_sample
from ddp_bench.samplers.blocks import DistributedBlockSampler
from ddp_bench.samplers.buckets import DistributedBucketSampler
from ddp_bench.samplers.exact import DistributedExactSampler
from ddp_bench.samplers.weighted import DistributedWeightedSampler


def sampler_arguments(
    name: SamplerName, dataset: Any, batch_size: int, rank: int, world_size: int
) -> dict[str, Any]:
    """DataLoader arguments: `sampler` and `batch_size`, or `batch_sampler`."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(f"--sampler {name} needs a map-style dataset with a length: leave it out.")
    place: dict[str, Any] = {"num_replicas": world_size, "rank": rank}
    sampler: object
    if name == "buckets":
        lengths = _column(name, dataset, "lengths")
        return {"batch_sampler": DistributedBucketSampler(lengths, batch_size, **place)}
    if name == "weighted":
        labels = _column(name, dataset, "targets", "labels")
        sampler = DistributedWeightedSampler.from_labels(labels, **place)
    elif name == "blocks":
        sampler = DistributedBlockSampler(dataset, **place)
    elif name == "exact":
        sampler = DistributedExactSampler(dataset, **place)
    else:
        sampler = DistributedSampler(dataset, **place)
    return {"sampler": sampler, "batch_size": batch_size}


def _column(name: SamplerName, dataset: Any, *attributes: str) -> Any:
    """One value for each sample, from the first of these attributes that the dataset has."""
    for attribute in attributes:
        values: Any = getattr(dataset, attribute, None)
        if hasattr(values, "__len__") and len(values) == len(dataset):
            return per_sample(f"The dataset's .{attribute}", values)
    if isinstance(dataset, Subset):
        return _column(name, dataset.dataset, *attributes)[list(map(int, dataset.indices))]
    raise UserError(
        f"--sampler {name} needs one value a sample in .{' or .'.join(attributes)}, which "
        f"{type(dataset).__name__} lacks: add it, or choose another sampler."
    )
