"""What the stack sampler finds. None of it is stored: a `Breakdown` is made from it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# `start` is a process's first batch, and `wrapper` a loader's own code around torch's iterator.
Part = Literal["dataset", "collate", "sampler", "wrapper", "start"]

# The names of the stages that are known whatever the user's code is.
READING = "reading"
DECODING = "decoding"
COLLATING = "collating"
GARBAGE = "garbage collection"
OTHER = "other"
UNEXPLAINED = "unexplained"

_BRIEF_SITES = 12  # the sites that `StackTimes.brief` keeps
_MOST_VIDEOS = 4096  # that are told apart, which bounds the memory


class Site(NamedTuple):
    """A place where a loader spends time."""

    part: Part
    name: str  # a transform, a known stage, or `library call in function`
    where: str | None = None  # file.py:line in the user's own code


class Cacheable(NamedTuple):
    """An image, a recording or a video whose decoding the decoded cache could serve."""

    decoded_bytes: int  # 0 where a size cannot be seen
    encoded_bytes: int
    video: int | None = None  # tells one video from another, since many samples may share each


@dataclass
class Decodes:
    """Sums over the stack samples that were in a decoder which the cache could serve.

    A large image takes longer, and so is sampled more often. Each stack sample is therefore
    weighted by its seconds over its image's bytes. The dataset's mean sizes are then the weighted
    bytes over `weight`.
    """

    seconds: float = 0.0
    weight: float = 0.0
    weighted_decoded_bytes: float = 0.0
    weighted_encoded_bytes: float = 0.0
    # For each video: its decoded bytes, and its visits. A visit begins when a stack sample finds
    # another video than the last one did. How often videos recur tells how many there are.
    videos: dict[int, tuple[int, int]] = field(default_factory=dict)
    latest_video: int | None = None

    def note(self, seconds: float, found: Cacheable) -> None:
        """Counts one stack sample, which stands for `seconds` and found this item being decoded."""
        self.seconds += seconds
        if found.video is not None:
            if found.video != self.latest_video:
                self._add_video(found.video, found.decoded_bytes, visits=1)
            self.latest_video = found.video
        elif found.decoded_bytes:
            weight = seconds / found.decoded_bytes
            self.weight += weight
            self.weighted_decoded_bytes += weight * found.decoded_bytes
            self.weighted_encoded_bytes += weight * found.encoded_bytes

    def add(self, other: "Decodes") -> None:
        """Adds another process's sums to these."""
        self.seconds += other.seconds
        self.weight += other.weight
        self.weighted_decoded_bytes += other.weighted_decoded_bytes
        self.weighted_encoded_bytes += other.weighted_encoded_bytes
        for video, (decoded_bytes, visits) in list(other.videos.items()):
            self._add_video(video, decoded_bytes, visits)

    def _add_video(self, video: int, decoded_bytes: int, visits: int) -> None:
        if video in self.videos or len(self.videos) < _MOST_VIDEOS:
            _, earlier_visits = self.videos.get(video, (0, 0))
            self.videos[video] = decoded_bytes, earlier_visits + visits


@dataclass
class StackTimes:
    """The seconds that a loader spent at each `Site` over `batches` batches, estimated by
    sampling."""

    cpu_s: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    wait_s: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    batches: int = 0  # without those of the part `start`
    approximate: bool = False  # CPU time was sampled from another thread, which the GIL biases
    cores: frozenset[int] = frozenset()  # on which any of the processes may run
    peak_bytes: int = 0  # the most memory that one of them has had to itself; 0 if not read
    decodes: Decodes = field(default_factory=Decodes)

    def add(self, other: "StackTimes") -> None:
        """Adds another process's or period's times to these."""
        for own, more in ((self.cpu_s, other.cpu_s), (self.wait_s, other.wait_s)):
            for site, seconds in list(more.items()):
                own[site] += seconds
        self.decodes.add(other.decodes)
        self.batches += other.batches
        self.approximate |= other.approximate
        self.cores |= other.cores
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)

    def brief(self) -> "StackTimes":
        """A copy to send to another node: only the costliest sites, and no videos."""

        def costliest(seconds: dict[Site, float]) -> dict[Site, float]:
            ranked = sorted(seconds.items(), key=lambda item: -item[1])
            return defaultdict(float, ranked[:_BRIEF_SITES])

        return replace(
            self,
            cpu_s=costliest(self.cpu_s),
            wait_s=costliest(self.wait_s),
            decodes=replace(self.decodes, videos={}),
        )


class LoaderStacks(NamedTuple):
    """The samples that were taken for one loader, in one period."""

    workers: StackTimes
    rank: StackTimes  # while it was inside the loader
    worker_pids: frozenset[int] = frozenset()


class Stuck(NamedTuple):
    """A process that has been working on one batch for some seconds, and where it is."""

    pid: int
    worker: int | None  # None: the rank itself
    since: float  # time.monotonic(); 0 if it holds the GIL, and could not say
    indices: str | None
    stack: str
    site: Site | None
