"""Stored results as `compare` reads them, in one form for sweeps and for pytest-benchmark."""

from ddp_bench.base.records.base import Record
from ddp_bench.base.records.comparison import Metric, Reading
from ddp_bench.base.records.machine import Machine


class Figure(Record):
    """One measured quantity, with how much it varied and how many observations it rests on."""

    value: float
    spread: float | None  # of one observation, relative to the value
    count: int


class StoredCase(Record):
    """One measured workload in a stored file: a sweep's trial, or a benchmark."""

    name: str
    workload: dict[str, str]  # what must be equal for a comparison to mean anything
    figures: dict[Metric, Figure]  # the rate first
    failure: str | None = None
    skipped: bool = False
    optional: bool = False  # the search chose to run this case, so another run may lack it
    seconds: float | None = None


class StoredResults(Record):
    """All the cases in one stored file, and what they were measured on."""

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
