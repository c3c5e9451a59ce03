"""Which settings would change the samples that arrive."""

from collections.abc import Callable, Sequence

from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Trace
from ddp_bench.schema.trial import Observation


class DataSafety:
    """`repeats` probes a stream with two workers, and is called at most once."""

    def __init__(self, specs: Sequence[LoaderSpec], repeats: Callable[[], str | None]) -> None:
        self._stream = specs[0].stream
        self._stale_epoch = any(one.stale_epoch for one in specs)
        self.handles = next((one.handles for one in specs if one.handles), ())
        self._probe, self._repeats = repeats, list[str | None]()
        self._whole: dict[int, int] = {}  # samples in an epoch, by workers
        self._at_least: dict[int, int] = {}
        self._shared_file: str | None = None

    def learn(self, settings: Settings, observation: Observation, traces: Sequence[Trace]) -> None:
        if file := next((trace.shared_file for trace in traces if trace.shared_file), None):
            self._shared_file = file
        if self._stream:
            counts = self._whole if observation.whole else self._at_least
            counts[settings.num_workers] = observation.samples

    def objection(self, settings: Settings, probe: bool = True) -> str | None:
        """Without `probe`, it goes by what is already known."""
        workers = settings.num_workers
        if settings.persistent_workers and self._stale_epoch:
            return (
                "The dataset's set_epoch would not reach persistent workers, so every epoch would "
                "be the first. Keep the epoch in a multiprocessing.Value, or in the sampler."
            )
        if workers and self.handles:
            return (
                f"The stream holds something open ({self.handles[0]}), which workers would share "
                "or copy. Open it in __iter__."
            )
        if workers and self._shared_file:
            return (
                f"Workers read {self._shared_file} through a handle that was opened before they "
                "started, so they move each other's position. Open it on first use in each process."
            )
        if workers > 1 and self._stream:
            if probe and not self._repeats:
                self._repeats.append(self._probe())
            if any(self._repeats):
                return self._repeats[0]
        fewest = min(self._whole, default=workers)
        if fewest < workers:
            expected = self._whole[fewest]
            found = self._whole.get(workers, max(expected, self._at_least.get(workers, 0)))
            if found != expected:
                amount = f"{found:,}" if workers in self._whole else f"at least {found:,}"
                return (
                    f"An epoch has {amount} samples, against {expected:,} with {fewest} workers. "
                    "Check how the stream splits itself, and drop_last, which acts in each worker."
                )
        return None

    def lacks_reference(self, settings: Settings) -> bool:
        """Whether the stream's end was seen with these workers, but not yet without any."""
        return settings.num_workers in self._whole and 0 not in self._whole

    def unchecked(self, settings: Settings) -> list[str]:
        """The checks that could not be made."""
        workers = settings.num_workers
        if self._stream and workers and not {0, workers} <= self._whole.keys():
            return [
                "The stream was not read to its end with and without workers, so it was not "
                "checked that they keep the epoch's length. The audit command looks further."
            ]
        return []
