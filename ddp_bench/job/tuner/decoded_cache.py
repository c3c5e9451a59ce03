"""The cache of decoded images, as a tuned loader's rank sees it."""

import multiprocessing
import os

from ddp_bench.base.records.history import CacheUse
from ddp_bench.loader.decoded.node import NodeCache
from ddp_bench.loader.inspection.ranks import rank_and_world_size

_CACHES: dict[int, NodeCache] = {}  # by pid, since a forked rank needs a descriptor of its own


def has_cache() -> bool:
    return bool(_CACHES)


def node_cache(size_bytes: int) -> NodeCache:
    """Opens the node's cache. All loaders share one, of the size that was first asked for."""
    if os.getpid() not in _CACHES:
        _CACHES[os.getpid()] = NodeCache(job_id(), size_bytes)
    return _CACHES[os.getpid()]


def use_of(cache: NodeCache) -> CacheUse:
    """Reads the cache's counters."""
    header = cache.header()
    reads = header.hits + header.misses
    return CacheUse(**header._asdict(), hit_rate=header.hits / reads if reads else None)


def job_id() -> str:
    """A name that all of the job's ranks on this node share, and that no other job has."""
    variables = os.environ
    for names in (
        ("MASTER_ADDR", "MASTER_PORT"),
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
        ("PMIX_NAMESPACE",),
    ):
        if rank_and_world_size()[1] > 1 and all(name in variables for name in names):
            return " ".join(variables[name] for name in names)
    has_peers = rank_and_world_size()[1] > 1 or multiprocessing.parent_process()
    return variables.get("DDP_BENCH_FOLDER") or str(os.getppid() if has_peers else os.getpid())
