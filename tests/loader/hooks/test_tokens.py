import numpy as np
import pytest
import torch

from ddp_bench.analysis.diagnosis.padding import grouped_padding
from ddp_bench.analysis.estimates.tokens import TokenSums, token_counts
from ddp_bench.base.records.trace import BATCH_RECORD
from ddp_bench.loader.hooks.tokens import count_tokens
from ddp_bench.samplers import DistributedBucketSampler

IDS = torch.arange(1, 41).view(2, 20)
MASK = (torch.arange(20) < torch.tensor([[20], [5]])).long()


@pytest.mark.parametrize(
    ("batch", "tokens"),
    [
        ({"input_ids": IDS, "attention_mask": MASK}, 25),
        ({"input_ids": IDS, "attention_mask": MASK.flip(1).bool()}, 25),
        ({"input_ids": IDS.numpy(), "attention_mask": MASK.numpy()}, 25),
        ({"input_ids": IDS, "lengths": [20, 5]}, 25),
        ({"input_ids": IDS.view(1, 40), "cu_seqlens": torch.tensor([0, 20, 25])}, 25),
        ({"input_ids": IDS}, 40),
        ({"input_ids": IDS * MASK}, -1),  # it looks padded, and nothing says with what
        ({"input_ids": IDS, "attention_mask": torch.zeros(2, 1, 20, 20)}, -1),
    ],
)
def test_tokens_are_told_from_padding_or_left_unknown(batch, tokens):
    assert count_tokens(batch)[:2] == (tokens, 40)


@pytest.mark.parametrize(
    "batch", [IDS, (IDS, MASK), {"image": IDS}, {"input_ids": IDS.to("meta")}, {"input_ids": "a"}]
)
def test_other_batches_have_no_tokens(batch):
    assert count_tokens(batch) is None


def records_of(batches):
    """`batches` holds the lengths of each batch's rows."""
    records = np.zeros(len(batches), BATCH_RECORD)
    for number, lengths in enumerate(batches):
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        tokens, positions, rows, *sampled = count_tokens(
            {"input_ids": mask, "attention_mask": mask}
        )
        fields = {"tokens": tokens, "positions": positions, "rows": rows, "lengths": sampled}
        for name, value in (fields | {"batch": number}).items():
            records[name][number] = value
    return records


def counts_of(*ranks):
    records = [records_of(batches) for batches in ranks]
    return token_counts(TokenSums.of(np.concatenate(records)), sum(map(len, ranks)), records, None)


def test_ranks_with_unequal_widths_wait_for_the_widest():
    counts = counts_of([[100, 50], [50, 50]] * 3, [[50, 50], [100, 50]] * 3)
    assert (counts.tokens, counts.positions) == (1500, 1800)
    assert counts.imbalance == pytest.approx(0.25)
    assert counts_of([[100, 50]] * 6).imbalance is None


def test_the_padding_predicted_for_grouping_is_what_our_sampler_leaves():
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 6400).clip(4, 512).astype(int)
    counts = counts_of(lengths.reshape(-1, 16))
    grouped = [lengths[batch] for batch in DistributedBucketSampler(lengths, 16, 1, 0)]
    real = 1 - lengths.sum() / sum(len(batch) * batch.max() for batch in grouped)
    assert 1 - counts.tokens / counts.positions > 0.6
    assert grouped_padding(counts, 100) == pytest.approx(real, abs=0.03)
