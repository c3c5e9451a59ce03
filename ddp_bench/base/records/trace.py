"""What passes between a command and its ranks for one timed run of a loader.

The command sends a `Window`, and each rank answers with a `Trace`. None of it is stored.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from ddp_bench.base.records.settings import Settings


Array = np.ndarray[Any, Any]
SpeedUp = Literal["reuse", "cache"]  # as under `run --tune`; the second adds a full decoded cache

SAMPLED_ROWS = 8  # the rows of a batch of token sequences whose lengths are recorded

# One row for each batch made, written by the process that made it.
BATCH_RECORD = np.dtype(
    [
        ("worker", "i8"),
        ("batch", "i8"),  # its place in the epoch
        ("start_s", "f8"),
        ("end_s", "f8"),
        ("cpu_s", "f8"),  # of the thread that made it
        ("pool_cpu_s", "f8"),  # of the process's other threads and its child processes meanwhile
        ("collate_s", "f8"),  # the part of cpu_s spent stacking samples into shared memory
        ("queued_s", "f8"),  # ready to run, with no core free
        ("total_cpu_s", "f8"),  # of the process since it began, when the batch was started
        ("total_queued_s", "f8"),
        ("short_by", "i8"),  # samples fewer than the batch size, in a stream
        ("cores", "i8"),  # that the process may run on
        # The rest is 0 unless the batch is token sequences.
        ("tokens", "i8"),  # -1 if they cannot be told from the padding
        ("positions", "i8"),
        ("rows", "i8"),
        ("lengths", "i4", (SAMPLED_ROWS,)),  # of a few rows, evenly spaced
    ]
)


def idle_s(made: Array) -> Array:
    """For each `BATCH_RECORD`: the time in which its thread neither ran nor waited for a core."""
    return np.asarray(made["end_s"] - made["start_s"] - made["cpu_s"] - made["queued_s"])


def waited_s(made: Array, processes: int) -> Array:
    """For each `BATCH_RECORD`: the wait for something outside the machine's cores, such as storage.

    A thread is also idle while its helpers work: a pool of threads, a decoder's own threads, or a
    child process. When more `processes` make batches than there are cores, those take longer than
    their CPU time, by as much as the cores are overfull.
    """
    crowding = np.maximum(1.0, processes / np.maximum(1, made["cores"]))
    return np.asarray(np.maximum(0.0, idle_s(made) - crowding * made["pool_cpu_s"]))


@dataclass(frozen=True)
class Window:
    """A request to the ranks for one fresh run of a loader.

    The run is a whole epoch, or else the start of one followed by a steady part.
    """

    settings: Settings
    batches: int  # the steps to take, unless the epoch ends first
    lead: int = 0  # how many of those steps come before the steady part
    whole: bool = False  # a real epoch, from the sampler's own start to its end
    position: int = 0  # batches read by earlier runs, which are not read again
    stepped: bool = True  # False: only drain the loader
    sample_memory_at: int | None = None  # the last step of an epoch that is expected to end
    fork: bool = False  # start persistent workers by fork, which is quick: their start is not timed
    rehearse: bool = False  # first read a whole epoch untimed, so that the dataset's cache is full
    slow_batches: int = 1  # that a new worker makes before their cost has settled
    mixed: bool = False  # take each batch from another part of the epoch, not several in a row
    speed_up: SpeedUp | None = None


@dataclass(frozen=True)
class Memory:
    """The memory that one rank and its workers used during a run."""

    pss_bytes: int  # of the rank and its workers
    worker_bytes: int  # the most that one worker has to itself


@dataclass(frozen=True)
class Trace:
    """What one rank measured in one run. Times are in seconds from the start of the epoch."""

    started_s: float  # when iter() returned
    arrived_s: Array  # when each batch arrived
    stepped_s: Array  # when each step ended
    ended_s: float  # the last step is done, and in a whole epoch the workers have stopped
    receive_cpu_s: float  # of the rank's main thread, outside the step and iter()
    step_cpu_s: float  # of the main thread, in all steps
    shm_bytes: int  # the peak on its node, over what was in use before
    memory: Memory | None = None
    memory_cpu_s: float = 0.0  # CPU time that we spent on reading it
    cut_short: bool = False  # the loop left the loader with its queue still full
    start_cpu_s: float | None = None  # of the main thread, in iter()
    lead: int = 0  # the steps before the steady part
    slow_batches: int = 1  # each worker's first ones in this run, which cost more than later ones
    queued_s: float = 0.0  # in the steady part: the main thread was ready, with no core free
    pin_cpu_s: float = 0.0  # of the pin thread
    process_cpu_s: float = 0.0  # of all the rank's threads
    samples: int = 0
    batch_bytes: int = 0
    shared_bytes: int = 0  # the part of batch_bytes that passes through /dev/shm
    sampler_s: float = 0.0  # the start of the sampler, where the run did not include it
    draws_s: float = 0.0  # in the sampler, for all the later batches
    made: Array | None = None  # a BATCH_RECORD for each batch, or a sample of very quick ones
    parts: Array | None = None  # which part of the epoch each batch was taken from
    shared_file: str | None = None  # that workers read through a descriptor of the rank's
    cpu_s: float = 0.0  # of the rank and its workers
    host_cpu_s: float = 0.0  # of every program, on the cores that the rank may use
    host_s: float = 0.0  # the time over which those two were counted
    busy_s: Array | None = None  # an emulated device's, for each step
    gpu_memory_bytes: int | None = None
    nvml_utilization: float | None = None  # in the steady part, or over a whole epoch
    all_reduce_s: float | None = None


@dataclass(frozen=True)
class Ceiling:
    """The time of one rank's step with no loader running, which no loader setting can beat."""

    samples: float
    step_s: float
    cpu_s: float  # the host's work, over all its threads
    device_s: float | None = None  # the device's own work
