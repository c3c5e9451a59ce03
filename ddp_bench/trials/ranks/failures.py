"""Turning what went wrong on a rank into one line that names the cause and the remedy."""

import re
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ddp_bench.base.errors import JobFailure, UserError
from ddp_bench.base.process.heartbeat import Phase
from ddp_bench.trials.ranks.hang_detector import Alarm

# The remedy for each known error, by a pattern in its text.
_REMEDIES = {
    r"out of shared memory|Bus error|shared memory\s*\(shm\)|</torch_|insufficient shared memory": (
        "/dev/shm is full: use fewer workers or less prefetch, or enlarge it "
        "(docker run --shm-size)."
    ),
    r"CUDA out of memory|OutOfMemoryError": "The GPU is full: use a smaller batch.",
    r"Too many open files|received 0 items of ancdata": (
        "File descriptors ran out: raise `ulimit -n`, or put fewer tensors in a batch."
    ),
    r"signal: Killed|SIGKILL|MemoryError|Cannot allocate memory": (
        "It may have run out of memory: use fewer workers, or raise the job's limit."
    ),
    r"Can't pickle|cannot pickle|PicklingError|Can't get local object": (
        "Workers that start by spawn or forkserver need a picklable dataset and collate "
        "function: use top-level functions, not lambdas, and open files on first use."
    ),
}
# gloo's errors name its source file. "Connection reset" alone may be the dataset's own.
_BROKEN_LINK = re.compile(r"gloo[/.]transport|ncclRemoteError|NCCL communicator was aborted")
_DOING = {
    Phase.LOADING: "loading data",
    Phase.SETTING_UP: "setting up",
    Phase.STEPPING: "in the step",
    Phase.WAITING: "waiting for the other ranks",
}


class RankLost(RuntimeError):
    """A `ControlGroup` cannot gather, because another rank has failed, left or hung."""


@dataclass(frozen=True)
class Raised:
    """An exception, in a form that any process can unpickle."""

    error: UserError | JobFailure
    second_hand: bool = False  # it is only the effect of another rank's failure

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> "Raised":
        """Turns a rank's exception into a one-line error, with a remedy where one is known."""
        if isinstance(error, UserError):
            return cls(UserError(_last_line(error).removeprefix("UserError: ")))
        if isinstance(error, JobFailure):
            return cls(error)
        detail = "".join(traceback.format_exception(error))
        causes = f"{_last_line(error)} {error.__cause__ or ''}"
        where = "" if rank is None else f"rank {rank}: "
        failure = JobFailure(_with_remedy(where + _last_line(error), causes), detail)
        return cls(failure, isinstance(error, RankLost) or bool(_BROKEN_LINK.search(str(error))))


def death(who: str, code: int, detail: str | None = None) -> JobFailure:
    """The failure for a process that ended. `code` is its exit status, or minus a signal."""
    known = -code in set(signal.Signals)
    how = f"was killed by {signal.Signals(-code).name}" if known else f"exited with status {code}"
    return JobFailure(_with_remedy(f"{who} {how}", how), detail)


def from_alarm(
    alarm: Alarm, inspect: Callable[[], Sequence[tuple[Phase, str]]], limit: str = "--timeout"
) -> JobFailure:
    """The failure for a `HangDetector`'s alarm. `inspect` gives each rank's phase and stacks, and
    is called only for a hang. `limit` is what the user should raise if a rank is only slow."""
    if alarm.kind != "hang":
        return OutOfTime() if alarm.kind == "deadline" else JobFailure(alarm.message)
    phases, stacks = zip(*inspect(), strict=True)
    return hang(alarm.limit_s, phases, "\n".join(stacks), limit)


def hang(
    seconds: float, phases: Sequence[Phase], stacks: str, limit: str = "--timeout"
) -> JobFailure:
    """The failure for a hang. It blames the ranks that are in the earliest phase."""
    stuck = [rank for rank, phase in enumerate(phases) if phase == min(phases)]
    who = ", ".join(f"rank {rank}" for rank in stuck) + (" is" if len(stuck) == 1 else " are")
    others = ", and the others wait for it" if len(stuck) < len(phases) else ""
    return JobFailure(
        f"No progress for {seconds:g} s: {who} stuck {_DOING[min(phases)]}{others}. "
        f"See the stacks in the detail; if it is only slow, raise {limit}.",
        stacks,
        "timeout",
    )


class OutOfTime(JobFailure):
    """The caller's deadline passed. That says nothing against the setting."""

    def __init__(
        self, reason: str = "The budget ran out.", detail: str | None = None, *_: object
    ) -> None:
        super().__init__(reason, detail, "timeout")


def _last_line(error: BaseException) -> str:
    """The error on one line.

    A worker's comes wrapped in its traceback, and ends in its own text.
    """
    text = str(error).strip()
    if "Original Traceback" in text:
        lines = text.rpartition("Traceback (most recent call last):")[2].splitlines()
        text = next((line for line in lines if line[:1].strip()), text)
        return re.sub(r"^[\w.]+\.(?=\w+:)", "", text)[:500]
    first = text.partition("\n")[0]
    if isinstance(error, UserError):
        return first
    return f"{type(error).__name__}: {first}".removesuffix(": ")[:500]


def _with_remedy(reason: str, evidence: str) -> str:
    """Adds the remedy whose pattern is in `evidence`, if there is one."""
    found = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, evidence))
    remedy = next(found, None)
    return f"{reason.rstrip('. ')}. {remedy}" if remedy else reason
