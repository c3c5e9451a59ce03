"""How the ranks of a node share its cores."""

from collections.abc import Sequence

from ddp_bench.schema.loader_spec import RankInfo


def cores_per_rank(places: Sequence[RankInfo]) -> tuple[float, int]:
    """On the tightest node, and the number of ranks that share cores there."""

    def share(place: RankInfo) -> tuple[float, int]:
        sharing = sum(
            other.host == place.host and bool(other.affinity & place.affinity) for other in places
        )
        return place.cores / sharing, sharing

    return min(map(share, places))
