"""How the loaders of a watched job fared over time. Times are seconds from the command's start."""

from typing import Literal

from ddp_bench.base import units
from ddp_bench.base.records.base import QuotedText, Record
from ddp_bench.base.records.settings import Settings


class RatePoint(Record):
    """A loader's rate and wait around one moment: a point of the report's plots."""

    at_s: float
    samples_per_s: float
    data_wait: float  # share of the time, the mean of the ranks
    paused_s: float = 0.0


class MemoryPoint(Record):
    """The memory that the job used at one moment."""

    at_s: float
    pss_bytes: int  # of the ranks and workers on the node of rank 0


class CacheUse(Record):
    """The node's cache of decoded images, frames and audio, over the whole job so far."""

    size_bytes: int
    used_bytes: int
    images: int
    hits: int
    misses: int  # the first epoch's among them
    hit_rate: float | None
    full: bool

    def __str__(self) -> str:
        if self.hit_rate is None:
            return (
                "The decoded cache was not used: it serves only the CPU decoders of Pillow, "
                "OpenCV, torchvision.io, TorchCodec and soundfile.read."
            )
        size = f"{units.size(self.used_bytes)} of {units.size(self.size_bytes)}"
        return (
            f"The decoded cache holds {self.images:,} images, frames or recordings in {size}"
            f"{' (full)' if self.full else ''}. It served {units.share(self.hit_rate)} of the "
            "decodes, counting the first epoch."
        )


class SettingsChange(Record):
    """A change that `--tune` made to a loader's settings while the job ran."""

    at_s: float
    settings: Settings
    reason: QuotedText


class LoaderHistory(Record):
    """What is known of one loader of a watched job, besides its trial at each setting."""

    loader: str  # where it was built, such as train.py:88
    purpose: Literal["training", "validation"]
    initial_settings: Settings  # the script's own
    batches: int  # on each rank
    paused_s: float  # checkpoints, validation and compiling within epochs, which are not counted
    step_core_wait: float  # the share of the step in which its threads waited for a core
    epoch_starts_s: tuple[float, ...] = ()  # each epoch's wait for its first batch; the last 1,000
    points: tuple[RatePoint, ...] = ()
    changes: tuple[SettingsChange, ...] = ()  # made by --tune, on the first rank
    ranks: tuple[int, ...] = ()  # those that the figures are of, as in `data_wait_by_rank`
    nodes: tuple[int, ...] = ()  # the node of each
    label: str | None = None  # for people: the nearest line that tells it from the other loaders
    framework: str | None = None  # "Trainer", if Hugging Face's Trainer built the loader
    worker_growth_bytes_per_s: float | None = None  # of a node's workers, if their memory grows
