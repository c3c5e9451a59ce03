"""Describes a loader from what can be seen without reading a sample.

`run` uses this inside the user's job, so it must not import pydantic, which is slow to load.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from ddp_bench.base.records.loader_spec import DatasetFacts, LoaderSpec, RankInfo
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.inspection import attributes, loaders
from ddp_bench.loader.inspection.generators import own_generators
from ddp_bench.loader.inspection.references import Named, reachable
from ddp_bench.loader.safety import mutability


def objects_of(loader: DataLoader[Any]) -> list[Named]:
    """Every object that the dataset or the collate function refers to, each with its path."""
    return list(reachable([("dataset", loader.dataset), ("collate_fn", loader.collate_fn)]))


def visible_facts(objects: Sequence[Named], stream: bool) -> DatasetFacts:
    """The facts about a dataset that its objects show: open handles, generators and setters."""
    return DatasetFacts(
        handles=attributes.shared_handles(objects, stream),
        unverified_generator=next((name for name, _ in own_generators(objects)), None),
        mutator=mutability.mutating_method(objects) or mutability.assignment(objects),
        switch=mutability.switch(objects),
    )


def spec_of(loader: DataLoader[Any], place: RankInfo, facts: DatasetFacts) -> LoaderSpec:
    """Builds the description of a rank's loader. Nothing else calls `LoaderSpec(...)`.

    A caller that knows more, such as the loader's own settings, adds it with `dataclasses.replace`.
    """
    return LoaderSpec(
        place=place,
        stream=isinstance(loader.dataset, IterableDataset),
        saves_state=hasattr(loader, "state_dict"),
        snapshot_every=vars(loader).get("snapshot_every_n_steps"),
        fetches_one_by_one=_fetches_one_by_one(loader),
        needs_workers=bool(loader.timeout or loader.multiprocessing_context),
        start_method=loaders.start_method(loader),
        facts=facts,
    )


def _fetches_one_by_one(loader: DataLoader[Any]) -> bool:
    """Whether the loader reads a batch's samples singly, so that `__getitems__` could help."""
    dataset = loader.dataset
    while type(dataset) is Subset:  # whose `__getitems__` only passes the call on
        dataset = dataset.dataset
    is_batched_map = loader.batch_sampler is not None and not isinstance(dataset, IterableDataset)
    return is_batched_map and not hasattr(type(dataset), "__getitems__")


def inspect_loader(loader: DataLoader[Any], place: RankInfo) -> LoaderSpec:
    """Describes a loader of a running job, without running any of the user's code."""
    spec = spec_of(loader, place, DatasetFacts())
    # An object that cannot be looked into must not end the watching.
    with suppress_in_script(Exception):
        facts = visible_facts(objects_of(loader), spec.stream)
        return replace(spec, facts=facts, stale_epoch=attributes.stale_epoch(loader.dataset))
    return spec
