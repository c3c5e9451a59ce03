import pytest

from ddp_bench.job.collector.memory_growth import MemoryGrowth

MIB = 2**20


def found(*mebibytes, pids=lambda second: [7]):
    growth = MemoryGrowth()
    for second, size in enumerate(mebibytes):
        growth.add(10.0 * second, dict.fromkeys(pids(second), size * MIB))
    return growth.found


def test_steady_growth_has_its_rate_also_after_those_workers_have_ended():
    assert found(100, 200, 300, 400, 500) == (400 * MIB, pytest.approx(10 * MIB))
    assert found(100, 200, 300, 400, 50, pids=lambda second: [second // 4]).grown_bytes == 300 * MIB


@pytest.mark.parametrize("sizes", [(100, 500, 510, 510, 512), (100, 110, 120, 130), (9, 9, 9, 900)])
def test_a_cache_that_has_filled_a_little_growth_and_one_jump_are_no_leak(sizes):
    assert found(*sizes) is None
