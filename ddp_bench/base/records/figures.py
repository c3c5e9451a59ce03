"""Stored figures in one form, whether a sweep or pytest-benchmark wrote them."""

from ddp_bench.base.records.base import Record
from ddp_bench.base.records.comparison import Metric, Reading
from ddp_bench.base.records.machine import Machine


class Figure(Record):
    value: float
    spread: float | None  # of one observation, relative to the value
    count: int


class StoredCase(Record):
    name: str
    workload: dict[str, str]  # what must be equal for a comparison to mean anything
    figures: dict[Metric, Figure]  # the rate first
    failure: str | None = None
    skipped: bool = False
    optional: bool = False  # we chose to run it, so another run may have chosen otherwise
    seconds: float | None = None


class StoredResults(Record):
    kind: str
    hardware: dict[str, str]
    software: dict[str, str]
    cases: tuple[StoredCase, ...]


class LoaderInfo(Record):
    """What `loader_benchmark` adds to a benchmark's `extra_info`, for `compare` to read."""

    machine: Machine
    workload: dict[str, str]
    readings: tuple[Reading, ...]
    seconds: float
