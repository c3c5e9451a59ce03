"""What each rank tells us about its loader and its node before any trial."""

from dataclasses import dataclass

from ddp_bench.schema.settings import Settings


@dataclass(frozen=True)
class RankInfo:
    """Where a rank runs."""

    host: str  # only compared, never stored
    node: int
    affinity: frozenset[int]
    cores: float
    memory_available: int
    shm_available: int
    granted_cores: float = 0.0  # what the process that started it may use


@dataclass(frozen=True)
class LoaderSpec:
    """One rank's loader, as far as can be told without reading from it."""

    place: RankInfo
    own_settings: Settings | None  # None for a bare Dataset
    batch_size: int | None
    epoch_batches: int | None
    samples: int | None  # in the whole dataset
    stream: bool
    start_method: str
    needs_workers: bool  # it has a timeout, or a multiprocessing context
    stale_epoch: bool
    handles: tuple[str, ...]
    object_bytes: int
