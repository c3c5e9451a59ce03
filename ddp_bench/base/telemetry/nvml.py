"""NVIDIA's management library. It starts no CUDA context, so it is safe before a fork."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pynvml


@contextmanager
def session() -> Iterator[bool]:
    """Initializes NVML for the block, and yields whether there is a driver."""
    try:
        pynvml.nvmlInit()
    except Exception:
        yield False
        return
    try:
        yield True
    finally:
        ask(pynvml.nvmlShutdown)


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """An NVML query's answer, or None if it fails.

    MIG, containers and old drivers each refuse some queries. The binding also has errors of its
    own: under WSL2 a card's name may not be UTF-8.
    """
    try:
        answer = query(*arguments)
    except Exception:
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer  # old bindings


def driver_version() -> str | None:
    with session() as present:
        return ask(pynvml.nvmlSystemGetDriverVersion) if present else None


class UtilizationSampler:
    """The mean of what nvidia-smi would show for some GPUs, between `start` and `stop`.

    They are named by UUID because NVML's order is not CUDA's. The driver renews its figure at
    most six times a second, so asking more often would tell nothing.
    """

    def __init__(self, uuids: Sequence[str], period_s: float = 0.2) -> None:
        self._uuids = uuids
        self._period_s = period_s
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._percent_sum = self._readings = 0

    def start(self) -> None:
        self.stop()
        self._stopping.clear()
        self._percent_sum = self._readings = 0
        self._thread = threading.Thread(target=self._sample, name="nvml", daemon=True)
        self._thread.start()

    def stop(self) -> float | None:
        """The mean, 0 to 1. None with no driver, under MIG, or if stopped within one period."""
        if self._thread:
            self._stopping.set()
            self._thread.join()
            self._thread = None
        return self._percent_sum / self._readings / 100 if self._readings else None

    def _sample(self) -> None:
        with session() as present:
            found = [ask(pynvml.nvmlDeviceGetHandleByUUID, uuid) for uuid in self._uuids if present]
            handles = [handle for handle in found if handle is not None]
            while handles and not self._stopping.wait(self._period_s):
                for handle in handles:
                    if (rates := ask(pynvml.nvmlDeviceGetUtilizationRates, handle)) is not None:
                        self._percent_sum += rates.gpu
                        self._readings += 1
