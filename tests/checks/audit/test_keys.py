"""Streams whose content hides a repeat, or only looks like one: WebDataset jobs above all."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.checks.audit.judge_keys import SharedKeys, shared_keys
from ddp_bench.checks.audit.read_stream import Limit, read_stream
from tests.checks.audit.two_ranks import audited

wds = pytest.importorskip("webdataset")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
SHARDS, PER_SHARD = 8, 10
SIZE = SHARDS * PER_SHARD


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """Class-balanced shards, whose keys start again in each."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(SHARDS):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for key in range(PER_SHARD):
                tar.write({"__key__": str(key), "id": shard * PER_SHARD + key, "cls": key % 10})
    return [str(folder / f"{shard}.tar") for shard in range(SHARDS)]


def samples(urls, **arguments):
    data = wds.WebDataset(urls, **{"shardshuffle": False, "nodesplitter": None, **arguments})
    return data.shuffle(20, seed=0).decode().to_tuple("id", "cls")


def batches(data, workers=0):
    augmented = data.map_tuple(lambda value: value + torch.rand(2), None)
    return DataLoader(augmented.batched(8), batch_size=None, num_workers=workers)


def errors(found):
    return {each.kind: each.count for each in found.findings if each.severity == "error"}


def gaps(found):
    return {gap.kind for gap in found.unchecked}


def test_a_missing_node_splitter_is_found_and_counted(urls):
    found = audited(lambda rank: batches(samples(urls, shardshuffle=8, seed=rank)))
    assert errors(found) == {"overlap": SIZE}


def test_balanced_shards_with_one_shuffle_seed_are_shown_to_be_apart(urls):
    found = audited(lambda rank: batches(samples(urls[rank::2]), workers=2))
    assert errors(found) == {}
    assert not gaps(found) & {"overlap", "worker_duplicates"}


def compared_keys(build):
    """What the keys alone show of two ranks' datasets, which is quicker than a whole audit."""

    def read(rank):
        return list(read_stream(DataLoader(build(rank), 8), 0, Limit(10_000, 60)).keys.values())

    return shared_keys(run_isolated(lambda: [read(0), read(1)], 90))


def test_a_split_after_the_keys_are_gone_is_left_to_the_content(urls):
    assert compared_keys(lambda rank: samples(urls).slice(rank, None, 2)) is None


def test_a_split_by_key_is_shown_to_be_apart(urls):
    def build(rank):
        data = wds.WebDataset(urls, shardshuffle=False)
        return data.select(lambda sample: int(sample["__key__"]) % 2 == rank)

    assert compared_keys(build) == SharedKeys(0)


@pytest.mark.parametrize("same_draws", [False, True])
def test_resampled_shards_overlap_only_if_they_are_drawn_alike(urls, same_draws):
    def build(rank):
        seed = 0 if same_draws else rank
        shards = wds.ResampledShards(urls, deterministic=True, worker_seed=lambda: seed)
        return wds.DataPipeline(shards, wds.tarfile_to_samples()).with_epoch(2 * SIZE)

    shared = compared_keys(build)
    assert (shared.count > 0, shared.doubt is None) == (same_draws, same_draws)


class Batches(IterableDataset):
    """Augmented batches of the ids, with balanced labels, in an order fixed by the seed."""

    def __init__(self, ids, seed, keyed=False):
        self.ids, self.keyed = random.Random(seed).sample(ids, len(ids)), keyed

    def __iter__(self):
        for part in torch.tensor(self.ids).split(8):
            batch = {"x": part + torch.rand(8), "y": part % 10}
            yield {**batch, "__key__": part} if self.keyed else batch


def test_equal_labels_are_only_a_guess():
    found = audited(lambda rank: DataLoader(Batches(range(rank * 80, rank * 80 + 80), 0), None))
    assert errors(found) == {}
    assert "overlap" in gaps(found)


@pytest.mark.parametrize("keyed", [False, True])
def test_augmented_batches_in_two_orders_are_not_called_clean(keyed):
    found = audited(lambda rank: DataLoader(Batches(range(80), rank, keyed), None))
    assert errors(found) == ({"overlap": 80} if keyed else {})
    assert ("overlap" in gaps(found)) != keyed


def test_a_stream_that_augments_ahead_is_not_called_clean():
    class Chunks(Batches):
        def __iter__(self):
            return (value for batch in super().__iter__() for value in batch["x"].tolist())

    assert "overlap" in gaps(audited(lambda rank: DataLoader(Chunks(range(160), rank), 8)))
