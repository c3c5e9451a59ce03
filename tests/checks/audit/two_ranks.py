import random

import numpy as np
import torch

from ddp_bench.checks.audit.collect import EvidenceCollector
from ddp_bench.checks.audit.judge import judge
from ddp_bench.checks.audit.judge_content import needs_shares


def audited(build):
    """Reads `build(rank)` for two ranks, one after the other, and judges them together."""
    collectors, evidence = [], []
    for rank in range(2):
        torch.manual_seed(rank)
        random.seed(rank)
        np.random.seed(rank)
        collectors.append(EvidenceCollector(build(rank), timeout_s=90))
        evidence.append(collectors[rank].collect())
    if needs_shares(evidence):
        evidence = [each.with_share(seen) for each, seen in zip(collectors, evidence, strict=True)]
    return judge(evidence)
