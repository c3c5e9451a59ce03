"""What the harness adds to each batch, beside a bare loop over the same free batches."""

import time

import pytest
from torch.utils.data import DataLoader

BATCHES = 4000
MOST_ADDED_S = 100e-6  # 1% of a 10 ms step


def free_batches():
    return DataLoader(range(BATCHES), batch_size=1)


def bare_cpu_s():
    began = time.process_time()
    for _ in free_batches():
        pass
    return (time.process_time() - began) / BATCHES


@pytest.mark.short
@pytest.mark.benchmark(min_rounds=3)
def test_the_harness_adds_little_to_a_batch(loader_benchmark):
    """In CPU time and at the best of several rounds, which a busy machine hardly changes."""
    trial = loader_benchmark(free_batches)
    measured_s = min(seen.cpu_s / seen.batches for seen in trial.observations)
    bare_s = min(bare_cpu_s() for _ in range(3))
    print(f"{measured_s * 1e6:.0f} µs a batch through the harness, {bare_s * 1e6:.0f} µs bare")
    assert bare_s / 3 < measured_s < 2 * bare_s + MOST_ADDED_S
