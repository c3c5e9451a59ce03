"""What the stack sampler finds. None of it is stored: a `Breakdown` is made from it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# `start` is a process's first batch, and `wrapper` a loader's own code around torch's iterator.
Part = Literal["dataset", "collate", "sampler", "wrapper", "start"]

READING, DECODING, COLLATING = "reading", "decoding", "collating"
GARBAGE, OTHER, UNEXPLAINED = "garbage collection", "other", "unexplained"

_BRIEF_SITES = 12


class Site(NamedTuple):
    """A place where a loader spends time."""

    part: Part
    name: str  # a transform, a known stage, or `library call in function`
    where: str | None = None  # file.py:line in the user's own code


@dataclass
class StackTimes:
    """Seconds by site, as estimated from samples, over `batches` batches."""

    cpu_s: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    wait_s: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    batches: int = 0  # without those of the part `start`
    approximate: bool = False  # CPU time was sampled from another thread, which the GIL biases
    cores: frozenset[int] = frozenset()  # on which any of the processes may run
    peak_bytes: int = 0  # the most memory that one of them has had to itself; 0 if not read
    # Of decoding that the cache could serve: its seconds; those of images of known size; and these
    # weighted by 1 / decoded bytes and by encoded / decoded bytes. Large images are sampled more.
    images: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)

    def add_image(self, seconds: float, decoded_bytes: int, encoded_bytes: int) -> None:
        weight = seconds / decoded_bytes if decoded_bytes else 0.0
        self._add_images((seconds, weight * decoded_bytes, weight, weight * encoded_bytes))

    def _add_images(self, more: tuple[float, ...]) -> None:
        self.images = tuple(map(sum, zip(self.images, more, strict=True)))

    def add(self, other: "StackTimes") -> None:
        for own, more in ((self.cpu_s, other.cpu_s), (self.wait_s, other.wait_s)):
            for site, seconds in list(more.items()):
                own[site] += seconds
        self._add_images(other.images)
        self.batches += other.batches
        self.approximate |= other.approximate
        self.cores |= other.cores
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)

    def brief(self) -> "StackTimes":
        """A copy with only the costliest sites."""

        def costliest(seconds: dict[Site, float]) -> dict[Site, float]:
            ranked = sorted(seconds.items(), key=lambda item: -item[1])
            return defaultdict(float, ranked[:_BRIEF_SITES])

        return replace(self, cpu_s=costliest(self.cpu_s), wait_s=costliest(self.wait_s))


class LoaderStacks(NamedTuple):
    """The samples that were taken for one loader, in one period."""

    workers: StackTimes
    rank: StackTimes  # while it was inside the loader
    worker_pids: frozenset[int] = frozenset()


class Stuck(NamedTuple):
    """A process that has been at one batch for some seconds, in its own words."""

    pid: int
    worker: int | None  # None: the rank itself
    since: float  # time.monotonic(); 0 if it holds the GIL, and could not say
    indices: str | None
    stack: str
    site: Site | None
