"""The one answer to "may this loader have these settings?", for all advice and trials."""

from collections.abc import Callable, Sequence
from typing import Any

from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.run import Notice
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Trace
from ddp_bench.base.records.trial import Observation

_RESEED = "Seed it from torch.utils.data.get_worker_info().seed in a worker_init_fn."


class SafetyPolicy:
    """Decides whether settings are safe for a loader, meaning that they would not change its data.

    It knows each rank's loader, and learns from the trials that it is shown. `probe_stream` says
    why two workers would repeat a stream, and is called at most once.
    """

    def __init__(
        self,
        specs: Sequence[LoaderSpec],
        probe_stream: Callable[[], str | None] | None = None,
    ) -> None:
        self._specs = specs
        self._stream = specs[0].stream
        self._own = specs[0].own_settings or Settings()
        self._probe_stream = probe_stream
        self._stream_was_probed = False
        self._stream_objection: str | None = None
        # By number of workers: the samples in a whole epoch, and in one that was cut short.
        self._whole: dict[int, int] = {}
        self._at_least: dict[int, int] = {}
        self._shared_file: str | None = self._fact("shared_file")
        self.handles: tuple[str, ...] = self._fact("handles") or ()

    def learn(self, settings: Settings, observation: Observation, traces: Sequence[Trace]) -> None:
        """Takes what a trial has shown: a file that workers share, and a stream's length."""
        if file := next((trace.shared_file for trace in traces if trace.shared_file), None):
            self._shared_file = file
        if self._stream:
            counts = self._whole if observation.whole else self._at_least
            counts[settings.num_workers] = observation.samples

    def objection(self, settings: Settings, probe: bool = True) -> str | None:
        """Says why the settings would change the data, or None if they are safe.

        Without `probe` it reads nothing, and goes by what is already known.
        """
        for spec in self._specs:
            if spec.fixed_settings and settings != spec.own_settings:
                return spec.fixed_settings
        if not settings.num_workers:
            return None
        forked = (spec.facts.fork_problem for spec in self._specs if spec.start_method == "fork")
        return (
            next(filter(None, forked), None)
            or self._frozen_dataset(settings)
            or self._shared_with_workers()
            or self.changes_as_it_is_read()
            or self._repeated_draws(settings)
            or self._too_few_shards(settings.num_workers)
            or self._repeated_stream(settings, probe)
            or self._changed_length(settings.num_workers)
        )

    def lacks_reference(self, settings: Settings) -> bool:
        """Whether the stream's end was seen with these workers, but not yet without any."""
        return settings.num_workers in self._whole and 0 not in self._whole

    def notices(self, settings: Settings) -> list[Notice]:
        """What to warn of about a pick: what it implies, and what could not be checked."""
        found = {}
        workers = settings.num_workers
        if settings.persistent_workers and not self._own.persistent_workers:
            found["persistent_workers"] = (
                "Persistent workers keep their first copy of the dataset, so a change that the "
                "script makes to it between epochs will not reach them. If it makes one, set "
                "persistent_workers=False."
            )
        if source := self._fact("repeats_each_epoch") or self._fact("repeats_in_workers"):
            found["random_state"] = (
                f"The dataset has random state of its own ({source}). Each new worker starts from "
                f"the same copy, and so repeats the same draws. {_RESEED}"
            )
        elif workers and (source := self._fact("unverified_generator")):
            found["random_state"] = (
                f"The dataset holds a random generator ({source}), and it was not checked that "
                f"workers reseed it. If they do not, they repeat its draws. {_RESEED}"
            )
        if self._shared_file:
            found["shared_file"] = self._shared_with_workers() or ""
        if workers != self._own.num_workers and any(spec.saves_state for spec in self._specs):
            found["saved_state"] = (
                "The loader's saved state fits one number of workers only, so the job cannot "
                "resume from an earlier checkpoint. Change num_workers only for a new run."
            )
        if self._stream and not self._probe_stream:
            if self._own.num_workers < 2 <= workers:
                found["stream"] = (
                    "Each worker repeats the whole stream unless the dataset splits it by "
                    "get_worker_info(). Check with ddp-bench audit before you add workers."
                )
        elif self._stream and workers and not {0, workers} <= self._whole.keys():
            found["unchecked"] = (
                "The stream was not read to its end with and without workers, so it was not "
                "checked that they keep the epoch's length. The audit command looks further."
            )
        return [Notice(kind=kind, message=message) for kind, message in found.items()]

    def _fact(self, name: str) -> Any:
        """One of the dataset's facts, from the first rank whose probe found it."""
        return next(filter(None, (getattr(spec.facts, name) for spec in self._specs)), None)

    def _frozen_dataset(self, settings: Settings) -> str | None:
        """Objects to persistent workers if the script may change its dataset between epochs."""
        if not settings.persistent_workers:
            return None
        if any(spec.stale_epoch for spec in self._specs):
            return (
                "The dataset's set_epoch would not reach persistent workers, so every epoch would "
                "be the first. Keep the epoch in a multiprocessing.Value, or in the sampler."
            )
        sign = self._fact("mutator") or (self._own.num_workers and self._fact("switch"))
        if sign and not self._own.persistent_workers:
            return (
                f"The dataset can be changed between epochs ({sign}), and persistent workers "
                "would keep their old copy. If it never is, set persistent_workers=True yourself."
            )
        return None

    def changes_as_it_is_read(self) -> str | None:
        """Objects to any workers if making a batch changes the dataset."""
        if part := self._fact("changes_itself"):
            return (
                f"Workers are not advised: making a batch changes {part}, and each worker would "
                "change a copy of its own."
            )
        return None

    def _shared_with_workers(self) -> str | None:
        """Objects to any workers if the dataset holds an open file or connection."""
        if self.handles:
            return (
                f"The dataset holds something open ({self.handles[0]}), which workers would share "
                "or copy. Open it on first use in each process, or in a stream's __iter__."
            )
        if self._shared_file:
            return (
                f"Workers read {self._shared_file} through a handle that was opened before they "
                "started, so they move each other's position. Open it on first use in each process."
            )
        return None

    def _repeated_draws(self, settings: Settings) -> str | None:
        """Objects to workers that would repeat random draws, unless the user's own already do."""
        own = self._own
        source = self._fact("repeats_in_workers")
        if source and settings.num_workers > 1 and own.num_workers <= 1:
            return f"Every worker would make the same random draws, from {source}. {_RESEED}"
        source = self._fact("repeats_each_epoch")
        already_restarts = own.num_workers and not own.persistent_workers
        if source and not (settings.persistent_workers or already_restarts):
            return f"Every epoch's workers would repeat the same draws, from {source}. {_RESEED}"
        return None

    def _too_few_shards(self, workers: int) -> str | None:
        most = min((spec.facts.most_workers or workers for spec in self._specs), default=workers)
        if workers <= most:
            return None
        return f"The stream raises with over {most} workers on a rank. Split it into more shards."

    def _repeated_stream(self, settings: Settings, probe: bool) -> str | None:
        """Objects to several workers if the stream does not split itself among them."""
        if settings.num_workers < 2 or not self._stream:
            return None
        if probe and self._probe_stream and not self._stream_was_probed:
            self._stream_objection = self._probe_stream()
            self._stream_was_probed = True
        return self._stream_objection

    def _changed_length(self, workers: int) -> str | None:
        """Objects to workers with which a stream's epoch had another length than with the
        fewest."""
        fewest = min(self._whole, default=workers)
        if fewest >= workers:
            return None
        expected = self._whole[fewest]
        found = self._whole.get(workers, max(expected, self._at_least.get(workers, 0)))
        if found == expected:
            return None
        amount = f"{found:,}" if workers in self._whole else f"at least {found:,}"
        return (
            f"An epoch has {amount} samples, against {expected:,} with {fewest} workers. "
            "Check how the stream splits itself, and drop_last, which acts in each worker."
        )
