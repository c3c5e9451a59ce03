"""Two versions of a pipeline, side by side: the document that `compare --json` prints."""

from typing import Literal

from ddp_bench.base.records.base import QuotedText, Record

Verdict = Literal["improved", "regressed", "equivalent", "inconclusive", "incomparable"]
DataVerdict = Literal["same", "changed", "unknown"]
Metric = Literal["samples_per_s", "calls_per_s", "cpu_s_per_sample", "peak_memory_bytes"]
METRICS: tuple[Metric, ...] = ("samples_per_s", "cpu_s_per_sample", "peak_memory_bytes")


class Reading(Record):
    """What one observation of one version contributes."""

    samples_per_s: float
    cpu_s_per_sample: float | None = None
    peak_memory_bytes: float | None = None


class Pair(Record):
    """One observation of each version, back to back."""

    base: Reading
    new: Reading


class Change(Record):
    """How one figure differs between the two versions."""

    metric: Metric
    base: float
    new: float
    ratio: float  # new over base
    interval: tuple[float, float] | None  # None: too few observations
    margin: float  # the share by which it may worsen
    verdict: Verdict


class StageChange(Record):
    """A place in the pipeline whose cost has changed. The times are for one sample."""

    where: str | None  # file.py:line in the user's code, of the new version if it is there
    name: str  # a transform, a known stage such as decoding, or a call
    base_s: float
    new_s: float


class CaseComparison(Record):
    """The comparison of one pipeline at one number of ranks."""

    name: str
    verdict: Verdict
    reason: QuotedText | None = None
    changes: tuple[Change, ...] = ()  # the rate first, then the costs
    more_seconds: float | None = None  # that an inconclusive case would need, roughly
    pairs: tuple[Pair, ...] = ()  # of a live comparison
    data: DataVerdict = "unknown"
    data_note: str | None = None  # a sentence
    stages: tuple[StageChange, ...] | None = None  # the largest change first; None if not sampled


class Comparison(Record):
    """The result of `compare`. Its verdict, ratio, interval and stages are the worst case's."""

    format: int = 1
    base: str
    new: str
    verdict: Verdict
    ratio: float | None = None  # new samples/s over base
    interval: tuple[float, float] | None = None
    reason: QuotedText | None = None
    more_seconds: float | None = None  # for all inconclusive cases together
    data: DataVerdict = "unknown"  # "changed" if it did in any case, "same" if it is in all
    data_note: str | None = None
    stages: tuple[StageChange, ...] | None = None
    margin: float
    passed: bool  # whether a CI job should go on
    seconds: float | None = None
    cases: tuple[CaseComparison, ...] = ()
    notes: tuple[str, ...] = ()
