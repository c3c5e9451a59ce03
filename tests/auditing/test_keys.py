"""Streams whose content hides a repeat, or only looks like one: WebDataset jobs above all."""

import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.auditing.two_ranks import audited

wds = pytest.importorskip("webdataset")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
SHARDS, PER_SHARD = 8, 20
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


def test_a_split_after_the_keys_are_gone_is_no_overlap(urls):
    found = audited(lambda rank: batches(samples(urls).compose(lambda s: islice(s, rank, None, 2))))
    assert errors(found) == {}


def test_resampled_shards_are_no_overlap(urls):
    found = audited(lambda rank: DataLoader(samples(urls, resampled=True).with_epoch(SIZE), 8))
    assert errors(found) == {}
    assert "overlap" in gaps(found)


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

    assert "overlap" in gaps(audited(lambda rank: DataLoader(Chunks(range(SIZE), rank), 8)))
