"""A trial is one loader setting of one case, with what was measured of it.

In these records, None means that a figure was not measured.
"""

from typing import Literal

from ddp_bench.base.records.base import QuotedText, Record
from ddp_bench.base.records.case import PageCache, Variant
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.tokens import TokenCounts

Status = Literal["ok", "failed", "timeout", "skipped", "unsafe"]
Bottleneck = Literal[
    "step", "cpu", "io", "stalls", "handoff", "sampler", "epoch_start", "straggler"
]


class Observation(Record):
    """One run of a loader on all ranks at once: a fresh one, or a stretch of a watched job."""

    # What was really run.
    whole: bool  # True: a whole epoch. False: the start of one, and a steady part.
    batches: int  # on each rank
    samples: int  # on all ranks
    seconds: float
    steady_batch_s: float  # time per batch once the loader is under way
    start_s: float  # until every rank has its first batch
    cpu_s: float  # of all ranks and workers

    # The same, extrapolated to a whole epoch. For an IterableDataset of unknown length, these
    # describe the steady part alone.
    epoch_samples: float
    epoch_s: float
    wait_s: tuple[float, ...]  # by rank
    step_s: float  # the total in all steps, not counting the wait for other ranks
    busy_s: float | None = None  # the device's own work, measured or emulated

    # If new workers were still getting faster as the run ended: the share that they may yet gain.
    unsettled: float | None = None
    wait_histogram: dict[int, int] = {}  # batches by round(20 * log10(wait in microseconds))
    loader_load: float | None = None  # the share of the workers' time spent making batches
    other_cores: float | None = None  # used by other programs, on the busiest node
    pss_bytes: int | None = None
    shm_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    nvml_utilization: float | None = None
    all_reduce_s: float | None = None  # per batch
    token_counts: TokenCounts | None = None  # in the same batches as `samples`

    @property
    def samples_per_s(self) -> float:
        return self.epoch_samples / self.epoch_s


class Percentiles(Record):
    """The median, the 90th and the 99th percentile of a time, in seconds."""

    p50: float
    p90: float
    p99: float


class RankTimeline(Record):
    """When one rank got and finished an epoch's first batches, in seconds from the epoch's start.

    A rank waits for data from the end of one step to the arrival of the next batch.
    """

    arrived_s: tuple[float, ...]
    stepped_s: tuple[float, ...]


class Trial(Record):
    """One loader setting of one case, and the figures from all its observations."""

    dataset: str
    loader: str | None = None  # in a watched job: where it was built, such as train.py:88
    world_size: int
    batch_size: int | None  # per GPU; None where the loader has no fixed one
    step: str  # as `StepSpec` prints it: "none", "emulated 26 ms", or a model's name
    variant: Variant = Variant()
    # A baseline is measured for comparison, such as PyTorch's defaults, and not as part of a grid.
    role: Literal["candidate", "baseline"] = "candidate"
    settings: Settings
    page_cache: PageCache = "warm"

    status: Status = "ok"
    reason: QuotedText | None = None
    detail: str | None = None  # the traceback, or every process's stack after a hang
    finished: bool = False  # False: interrupted, and `--resume` would observe it further

    samples_per_s: float | None = None
    interval: tuple[float, float] | None = None  # the 95% confidence interval of samples_per_s
    tokens_per_s: float | None = None  # without padding, where the batches are token sequences
    padding: float | None = None  # the share of those batches' positions that holds no token
    data_wait: float | None = None  # share of time, the mean of the ranks
    data_wait_by_rank: tuple[float, ...] | None = None
    epoch_start_s: float | None = None
    batch_wait_s: Percentiles | None = None
    cpu_cores: float | None = None  # kept busy by all ranks and workers
    loader_load: float | None = None
    step_s: float | None = None  # the mean, not counting the wait for other ranks
    ceiling_share: float | None = None  # the rate over that of the step with no loader running
    gpu_utilization: float | None = None
    utilization_source: Literal["cuda-events", "emulated"] | None = None
    nvml_utilization: float | None = None
    peak_memory_bytes: int | None = None
    peak_shm_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    all_reduce_s: float | None = None  # per batch
    bottleneck: Bottleneck | None = None
    straggler_rank: int | None = None

    observations: tuple[Observation, ...] = ()
    timeline: tuple[RankTimeline, ...] = ()
