"""What the audit makes of the ranks' indices alone."""

import numpy as np
import pytest

from ddp_bench.base.records.audit import AuditFinding
from ddp_bench.checks.audit.evidence import Draws, RankEvidence
from ddp_bench.checks.audit.judge_indices import judge_indices


def endless(seed):
    """A sampler that never ends, over a dataset that has no length."""
    indices = np.random.default_rng(seed).integers(1000, size=200)
    draws = Draws(
        indices,
        batch_sizes=np.full(50, 4),
        complete=False,
        positional=False,
        dataset_size=None,
        subset=None,
        next_epoch=indices[::-1],
        has_set_epoch=False,
        shuffle=None,
        resamples=False,
        repeats_across_ranks=False,
        picks_subset=False,
        exact=False,
        drop_last=False,
        unit=4,
    )
    return RankEvidence("dataset", 0, draws=draws)


@pytest.mark.parametrize(("seeds", "kinds"), [((0, 0), ["overlap"]), ((0, 1), [])])
def test_endless_samplers_with_one_seed_overlap_though_the_dataset_has_no_length(seeds, kinds):
    verdicts = judge_indices([endless(seed) for seed in seeds])
    assert [each.kind for each in verdicts if isinstance(each, AuditFinding)] == kinds
