import pytest

from ddp_bench.base.records.loader_spec import RankInfo
from ddp_bench.base.telemetry.sharing import cores_per_rank


def rank(first_core, cores, quota=None, host="a"):
    affinity = frozenset(range(first_core, first_core + cores))
    usable = min(cores, quota[1]) if quota else cores
    return RankInfo(host, 0, affinity, usable, 0, 0, quotas=(quota,) if quota else ())


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([rank(0, 16), rank(0, 16)], (8, 2)),
        ([rank(0, 8), rank(8, 8)], (8, 1)),
        ([rank(0, 8, ("pod", 6)), rank(8, 8, ("pod", 6))], (3, 2)),
        ([rank(0, 8, ("task 0", 6)), rank(8, 8, ("task 1", 6))], (6, 1)),
        ([rank(0, 8, ("pod", 6)), rank(0, 8, ("pod", 6), host="b")], (6, 1)),
        ([rank(0, 8, ("slurm", 16)), rank(8, 8, ("slurm", 16))], (8, 1)),
    ],
)
def test_ranks_share_common_cores_and_common_quotas(places, expected):
    assert cores_per_rank(places) == expected
