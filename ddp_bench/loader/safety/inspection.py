"""What a loader shows without any sample being read. It imports no pydantic, for `run`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.base.records.loader_spec import DatasetFacts, LoaderSpec, RankInfo
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.inspection import attributes
from ddp_bench.loader.inspection.generators import own_generators
from ddp_bench.loader.inspection.references import Named, reachable
from ddp_bench.loader.safety import mutability


def objects_of(loader: DataLoader[Any]) -> list[Named]:
    return list(reachable([("dataset", loader.dataset), ("collate_fn", loader.collate_fn)]))


def visible_facts(objects: Sequence[Named], stream: bool) -> DatasetFacts:
    return DatasetFacts(
        handles=attributes.shared_handles(objects, stream),
        unverified_generator=next((name for name, _ in own_generators(objects)), None),
        mutator=mutability.mutating_method(objects) or mutability.assignment(objects),
        switch=mutability.switch(objects),
    )


def inspect_loader(loader: DataLoader[Any], place: RankInfo) -> LoaderSpec:
    stream = isinstance(loader.dataset, IterableDataset)
    spec = LoaderSpec(place, stream=stream, saves_state=hasattr(loader, "state_dict"))
    with suppress_in_script(
        Exception
    ):  # an object that cannot be looked into must not end the watching
        facts = visible_facts(objects_of(loader), stream)
        return replace(spec, facts=facts, stale_epoch=attributes.stale_epoch(loader.dataset))
    return spec
