"""How the ranks of a node share its cores."""

from collections.abc import Iterator, Sequence

from ddp_bench.base.records.loader_spec import RankInfo


def cores_per_rank(places: Sequence[RankInfo]) -> tuple[float, int]:
    """The cores of the rank that has fewest, and the number of ranks that share cores with it.

    Ranks share the cores that their affinities have in common. They also share a CPU quota, even
    when each is bound to cores of its own.
    """

    by_host: dict[str, list[RankInfo]] = {}
    for place in places:
        by_host.setdefault(place.host, []).append(place)

    def shares(place: RankInfo) -> Iterator[tuple[float, int]]:
        """For each limit on this rank's cores: its share of them, and how many ranks share them."""
        on_node = by_host[place.host]
        sharing = sum(bool(other.affinity & place.affinity) for other in on_node)
        yield place.cores / sharing, sharing
        for quota in place.quotas:
            sharing = sum(quota in other.quotas for other in on_node)
            yield quota[1] / sharing, sharing

    return min(share for place in places for share in shares(place))
