"""The result of `sweep`, `tune` or `run`: the document that is stored, and that `--json` prints."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ddp_bench.base.records.base import QuotedText, Record
from ddp_bench.base.records.case import Variant
from ddp_bench.base.records.history import CacheUse, LoaderHistory, MemoryPoint
from ddp_bench.base.records.machine import Machine, Software
from ddp_bench.base.records.pipelines import PipelineResult
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.stacks import Part
from ddp_bench.base.records.trial import Bottleneck, Trial

FORMAT = 1  # the version of the stored document

# Why a loader is slow.
CauseKind = Literal[
    "cpu", "io", "stalls", "gc", "collate", "sampler", "wrapper", "handoff", "start", "stop",
    "idle_workers", "affinity", "straggler", "hang", "cores", "settings", "decoding", "memory",
    "snapshot", "other_load", "uneven_steps", "padding",
]  # fmt: skip

# What a finding is about. `cause` describes the main cause, and `limit` the bottleneck's cost.
FindingKind = Literal[
    "cause", "limit", "unexplained", "loss", "slowed_step", "idle_device", "stages",
    "slow_samples", "missing_cores", "padding", "token_imbalance",
]  # fmt: skip

# What a what-if changes. The last four are image pipelines, by their names in `--pipeline`.
# The last four kinds are image pipelines, by their names in `--pipeline`.
WhatIfKind = Literal[
    "remove_cause", "settings", "more_cores", "decoded_cache", "reuse_memory", "fetch_in_threads",
    "group_by_length", "pack",
    "uint8", "tensor", "resized", "spdl",
]  # fmt: skip


class Recommendation(Record):
    """The loader settings to use for one dataset at one GPU count, and what they gain."""

    dataset: str
    world_size: int
    batch_size: int | None
    step: str
    settings: Settings
    samples_per_s: float | None
    gain_over_default: float | None = None  # a ratio, over the rate with num_workers=0
    gain_over_rule: float | None = None  # over the rate with `rule_workers` workers
    interval: tuple[float, float] | None = None  # 95%, of samples_per_s
    loader: str | None = None  # in a watched job: where it was built
    rule_workers: int | None = None  # the rule of thumb, min(cores // gpus, 4)
    gain_over_start: float | None = None  # in a watched job: over the settings that it began with
    start_predicted: bool = False  # the first settings ran too briefly, so their rate is predicted
    predicted: bool = False  # these settings were not run, so the rate and the gain are predicted


class ScalingPoint(Record):
    """The recommended setting's rate at one GPU count."""

    world_size: int
    samples_per_s: float
    speedup: float  # over the fewest GPUs measured
    efficiency: float  # the speedup, as a share of a linear one


class Scaling(Record):
    """The recommended setting's rate at each GPU count."""

    dataset: str
    points: tuple[ScalingPoint, ...]
    stops_after: int | None  # None: it scaled as far as was measured
    loader_bound: bool = False  # past that count, loading is the limit and not the step


class Strategy(Record):
    """One variant of the training, at the recommended loader settings."""

    dataset: str
    world_size: int
    step: str
    variant: Variant
    samples_per_s: float
    interval: tuple[float, float] | None
    relative: float | None  # over the first variant at this GPU count
    speedup: float | None  # over the same variant on one GPU
    efficiency: float | None
    all_reduce_s: float | None
    peak_memory_bytes: int | None
    gpu_memory_bytes: int | None
    global_batch_size: int | None
    learning_rate: float | None  # scaled linearly with the global batch size


class Stage(Record):
    """A part of a sample's time: reading, decoding, a transform, collating or a function."""

    name: str
    seconds_per_sample: float
    share: float
    cpu_seconds_per_sample: float | None = None  # the rest is waiting
    where: str | None = None  # file.py:line, in the user's own code
    part: Part = "dataset"

    @property
    def label(self) -> str:
        return f"{self.where} ({self.name})" if self.where else self.name

    @property
    def cpu_s(self) -> float:
        """The CPU time for one sample. If it was not measured, all the time is taken as CPU."""
        if self.cpu_seconds_per_sample is None:
            return self.seconds_per_sample
        return min(self.cpu_seconds_per_sample, self.seconds_per_sample)

    @property
    def waits(self) -> bool:
        """Whether most of the stage's time is spent waiting, as for storage."""
        return self.cpu_s < self.seconds_per_sample / 2


class SlowSample(Record):
    """A sample that took far longer to load than the median one."""

    sample: str  # its index, or its path
    seconds: float


class Images(Record):
    """The images, recordings or videos that a loader was seen to decode in a way that the decoded
    cache can serve. The sizes are means for one of them."""

    cacheable_share: float  # of the decoding's CPU time
    decoded_bytes: int | None = None
    encoded_bytes: int | None = None
    files: int | None = None  # an estimate of the number of videos; other samples have a file each


class Breakdown(Record):
    """Where a sample's time goes."""

    stages: tuple[Stage, ...] = ()  # costliest first
    slowest: tuple[SlowSample, ...] = ()
    median_sample_s: float | None = None
    elsewhere: tuple[Stage, ...] = ()  # the costliest of the sampler, a wrapper and a first batch
    images: Images | None = None
    approximate: bool = False  # CPU time was sampled from another thread, which the GIL biases


class WhatIf(Record):
    """A change to the pipeline or the machine, and what it would gain."""

    change: str  # a sentence
    code: str | None = None  # to paste
    gain: float  # a ratio, over the recommended setting's rate
    measured: bool  # False: predicted
    cores_freed: float | None = None  # for each rank
    cause: CauseKind | None = None  # that it removes
    where: str | None = None  # file.py:line
    kind: WhatIfKind | None = None  # None in a run that an earlier release stored
    stage: str | None = None  # the name of the `Stage` that it removes; a line may have several
    upper_bound: bool = False  # `gain` is the most that the change can give
    padding: float | None = None  # the share of positions that is predicted to stay padding


class Finding(NamedTuple):
    """One statement of a diagnosis. It is stored in `findings` and `finding_kinds`."""

    kind: FindingKind
    text: str


class Diagnosis(Record):
    """What holds back the recommended setting."""

    dataset: str
    world_size: int
    loader: str | None = None  # in a watched job: where it was built
    bottleneck: Bottleneck | None
    cause: CauseKind | None = None  # the main one, which the first finding describes
    where: str | None = None  # its file.py:line
    ceiling_samples_per_s: float | None = None  # one batch replayed through the step
    breakdown: Breakdown = Breakdown()
    predicted_cores_per_gpu: float | None = None  # to keep the step fed
    predicted_samples_per_s_by_cores: dict[int, float] = {}  # by the cores of a node
    findings: tuple[str, ...] = ()  # plain sentences
    remedies: tuple[str, ...] = ()  # best first
    what_ifs: tuple[WhatIf, ...] = ()  # best first
    finding_kinds: tuple[FindingKind, ...] = ()  # of each finding; empty in an earlier release

    def findings_with_kinds(self) -> list[Finding]:
        """Empty for a run that an earlier release stored, whose findings have no kinds."""
        return list(map(Finding, self.finding_kinds, self.findings))

    def with_findings(self, findings: Iterable[Finding]) -> "Diagnosis":
        """A copy that has these findings in place of its own."""
        listed = list(findings)
        texts = tuple(finding.text for finding in listed)
        kinds = tuple(finding.kind for finding in listed)
        return self.model_copy(update={"findings": texts, "finding_kinds": kinds})


class Notice(Record):
    """A reason to doubt a figure, or a check that could not be made."""

    kind: str
    message: QuotedText


class Run(Record):
    """Everything that one `sweep`, `tune` or `run` command measured and concluded.

    Runs that earlier releases stored must still open, so every new field needs a default.
    """

    format: int = FORMAT
    command: Literal["sweep", "tune", "run"] = "sweep"
    run_dir: str | None = None  # the folder that the run was read from; not stored
    created: str  # ISO 8601, UTC
    complete: bool = False
    seconds: float | None = None
    options: dict[str, Any] = {}
    machine: Machine  # the first node
    nodes: tuple[Machine, ...] = ()  # every node, where there are several
    slowest_node: int | None = None  # an index into `nodes`
    software: Software
    replicas_agree: bool | None = None  # all ranks ended with the same model parameters
    trials: tuple[Trial, ...] = ()
    recommendations: tuple[Recommendation, ...] = ()
    scaling: tuple[Scaling, ...] = ()
    strategies: tuple[Strategy, ...] = ()
    pipelines: tuple[PipelineResult, ...] = ()
    diagnoses: tuple[Diagnosis, ...] = ()
    warnings: tuple[Notice, ...] = ()
    loaders: tuple[LoaderHistory, ...] = ()  # of a watched job
    memory: tuple[MemoryPoint, ...] = ()  # of a watched job, over time
    decoded_cache: CacheUse | None = None  # on the node of rank 0
    slurm_job_name: str | None = None  # of a watched job
    ranks_had_gpus: bool | None = None
    job_ranks: int | None = None  # the ranks that were watched, whether or not they read a loader
