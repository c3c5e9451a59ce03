"""A loop that fetches several batches before it trains on any, as the Hugging Face Trainer does
with each accumulation window."""

from typing import Any

from ddp_bench.trials.steps.step import DeviceUse, Step


class GroupedStep(Step):
    """Holds batches back until it has a group of them, and then runs another step on each."""

    def __init__(self, step: Step, batches: int) -> None:
        self._step = step
        self._batches = batches
        self._fetched = list[Any]()
        self.lockstep = step.lockstep

    def begin(self) -> None:
        self._fetched.clear()
        self._step.begin()

    def open_window(self) -> None:
        self._step.open_window()

    def __call__(self, batch: Any) -> None:
        self._fetched.append(batch)
        if len(self._fetched) == self._batches:
            self._train()

    def drain(self) -> None:
        self._train()  # an epoch's last group may be short
        self._step.drain()

    def end(self) -> DeviceUse:
        return self._step.end()

    def _train(self) -> None:
        while self._fetched:
            self._step(self._fetched.pop(0))
