"""What one version of a pipeline is asked to read for a comparison, and what it reports back.

The command's own process has no torch, so these hold only plain values and NumPy arrays.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ddp_bench.base.records.stacks import StackTimes


@dataclass(frozen=True)
class Stretch:
    """Some consecutive batches of the first epoch, which both versions make with the same seeds."""

    first_sample: int
    samples: int
    warm_up_samples: int = 4  # of the first batch, which are read once before any is timed
    core: int | None = None  # the one to run on
    meeting: Path | None = None  # a folder in which the two versions wait for each other
    second_half_first: bool = False  # so that neither version always warms the other's page cache
    keep_batch: int | None = None  # the number of a batch whose values are wanted


class KeptField(NamedTuple):
    """One field of a batch, in a form that can be looked into without torch."""

    type_name: str
    values: Any  # a NumPy array, or None for a field that is no tensor, array or list of numbers


@dataclass
class StretchReading:
    """What a `Stretch` cost one version, and what its batches were."""

    samples: int = 0
    cpu_s: float = 0.0  # of the process, its threads and its children
    other_cpu_s: float = 0.0  # the part of that outside the thread that read the batches
    wait_s: float = 0.0  # neither working nor waiting for the core
    wall_s: float = 0.0
    digests: dict[int, dict[str, bytes]] = field(default_factory=dict)  # by batch, then by field
    indices: dict[int, str] = field(default_factory=dict)  # by batch, as text
    kept: dict[str, KeptField] = field(default_factory=dict)  # of `Stretch.keep_batch`, by name
    stacks: StackTimes = field(default_factory=StackTimes)
    sources: dict[str, list[str]] = field(default_factory=dict)  # the user's files, as lines


@dataclass(frozen=True)
class EpochReading:
    """The real loader, with its workers, read from an epoch's start for some time."""

    arrived_s: list[float]  # when each batch came
    samples: list[int]  # the samples so far, at each batch
    is_whole: bool  # the epoch ended before the time did
    end_s: float  # from the last batch until the loader had stopped its workers

    def seconds_for(self, samples: int) -> float:
        """The time until at least this many samples had come."""
        return next(at for at, n in zip(self.arrived_s, self.samples, strict=True) if n >= samples)
