"""What-ifs that the queue model predicts: a cause removed, uint8 batches, or more cores."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from ddp_bench.analysis.diagnosis.causes import Cause
from ddp_bench.analysis.diagnosis.stage_costs import StageCosts
from ddp_bench.analysis.search.space import Space
from ddp_bench.analysis.simulation.simulate import predict
from ddp_bench.base import units
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Breakdown, Diagnosis, WhatIf
from ddp_bench.base.records.trial import Trial

WORTH_SAYING = 1.05  # the least gain of any advice
SEND_UINT8 = "Send the images as uint8, and convert and normalize them on the device."
_UINT8_CODE = """\
# In the Compose, in place of the conversion to floats and Normalize(mean, std):
transforms.PILToTensor()

# In the training step:
images = transforms.functional.normalize(images.to(device, non_blocking=True) / 255, mean, std)"""
_IN_THREADS = (
    "Read a batch's samples in threads, with a __getitems__ method, if the dataset is thread-safe."
)
_THREADS_CODE = """\
# In the dataset's class. The DataLoader calls it with each batch's indices.
def __getitems__(self, indices):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor({threads}) as threads:
        return list(threads.map(self.__getitem__, indices))"""
_MOST_THREADS = 32
_THREAD_S = 1.5e-4  # the CPU time of starting and ending a thread
_MOST_WORKERS = 256  # no larger worker count is simulated


def with_what_ifs(diagnosis: Diagnosis, what_ifs: Iterable[WhatIf]) -> Diagnosis:
    """Stores the what-ifs that gain something in the diagnosis, best first, as its remedies."""
    worthwhile = (what_if for what_if in what_ifs if what_if.gain >= WORTH_SAYING)
    ranked = tuple(sorted(worthwhile, key=lambda what_if: -what_if.gain))
    remedies = tuple(what_if.change for what_if in ranked)
    return diagnosis.model_copy(update={"what_ifs": ranked, "remedies": remedies})


def with_uint8_note(change: str, trial: Trial) -> str:
    """A change that sends uint8 moves work to the device, which an emulated step leaves out."""
    if not trial.step.startswith("emulated"):
        return change
    note = "the emulated step does not convert uint8"
    return f"{change.removesuffix('.')} ({note})."


def cores_per_gpu(batch_cpu_s: float, resources: Resources) -> float | None:
    """The cores that keep the step fed, with at least one for the step itself."""
    if not resources.step_s:
        return None
    return batch_cpu_s / resources.step_s + max(1.0, resources.step_cpu_s / resources.step_s)


class Predictor:
    """Predicts how much faster a loader would be after a change.

    Each gain is a ratio of two predictions, so that the model's bias on this job cancels.
    """

    def __init__(
        self, trial: Trial, profile: Profile, resources: Resources, ceiling: float | None
    ) -> None:
        self._trial = trial
        self._profile = profile
        self._resources = resources
        self._rate = trial.samples_per_s or 0.0
        most = self._rate / trial.ceiling_share if trial.ceiling_share else math.inf
        self._ceiling = max(ceiling or most, self._rate)
        self._batches_per_s = float(predict(profile, resources, [trial.settings])[0])

    @property
    def explained(self) -> float | None:
        """The share of a batch's measured time that the model accounts for."""
        steps = self._steps_per_s
        return steps / self._batches_per_s if steps else None

    def without(self, cause: Cause) -> WhatIf:
        """Predicts the gain from one cause's remedy."""
        what_if = self._what_if(cause.profile, cause.remedy, cause.code, cause.resources)
        return what_if.model_copy(
            update={
                "gain": min(what_if.gain, cause.most_gain),
                "cause": cause.kind,
                "where": cause.where,
                "kind": cause.remedy_kind,
                "stage": cause.stage,
            }
        )

    def what_ifs(self, breakdown: Breakdown) -> Iterator[WhatIf]:
        """Predicts the changes that are not tied to one cause: uint8 batches, and more cores."""
        costs = StageCosts(self._profile, breakdown)
        if costs.float_stages:
            change = with_uint8_note(SEND_UINT8, self._trial)
            yield self._what_if(costs.sent_as_uint8(), change, _UINT8_CODE).model_copy(
                update={"kind": "uint8"}
            )
        yield from self._more_cores()

    def fetched_in_threads(self) -> WhatIf:
        """Predicts the gain from reading a batch's samples at once, so that their waits overlap."""
        profile = self._profile
        samples = self._trial.batch_size or 1
        threads = min(samples, _MOST_THREADS)
        share = math.ceil(samples / threads) / samples
        changed = replace(
            profile,
            wait_s=share * profile.wait_s,
            slower_wait_s=share * profile.slower_wait_s,
            cpu_s=profile.cpu_s + threads * _THREAD_S,
        )
        what_if = self._what_if(changed, _IN_THREADS, _THREADS_CODE.format(threads=threads))
        return what_if.model_copy(update={"kind": "fetch_in_threads", "cores_freed": None})

    @cached_property
    def rates_by_cores(self) -> dict[int, float]:
        """The best samples/s with the node's cores, and with 2, 4 and 8 times as many."""
        profile = self._profile
        resources = self._resources
        settings = self._trial.settings
        node_cores = max(1, round(resources.cores * resources.sharing))
        workers_per_core = max(1.0, profile.making_s / max(profile.all_cpu_s, 1e-6))
        rates = {}
        for cores in (node_cores * factor for factor in (1, 2, 4, 8)):
            larger = replace(resources, cores=cores / resources.sharing)
            filling = larger.cores * workers_per_core  # the workers that keep every core busy
            wanted = (filling - 2, filling - 1, filling, 1.5 * filling, 2 * filling)
            counts = sorted({min(_MOST_WORKERS, max(1, math.ceil(count))) for count in wanted})
            space = Space(larger.cores, pin=settings.pin_memory)
            best = predict(profile, larger, [settings, *space.at(counts, depths=[4])]).max()
            rates[cores] = min(self._ceiling, self._rate * float(best) / self._batches_per_s)
        return rates

    def _more_cores(self) -> Iterator[WhatIf]:
        """Predicts the gain from twice as many cores."""
        # A loader that leaves cores unused, as a stream with one shard must, needs no more.
        if self._trial.settings.num_workers >= self._resources.cores * 0.6 - 1:
            (_, now), (cores, doubled), *_ = self.rates_by_cores.items()
            change = f"Run on {units.count(cores, 'core')} a node, twice as many, and tune again."
            yield WhatIf(
                change=change, gain=doubled / now, measured=False, cause="cores", kind="more_cores"
            )

    @property
    def _steps_per_s(self) -> float | None:
        """The measured steps a second, or None if the batch size is not known."""
        observations = self._trial.observations
        if observations:
            batches = sum(seen.batches for seen in observations)
            samples = sum(seen.samples for seen in observations) // batches
        else:
            samples = (self._trial.batch_size or 0) * self._trial.world_size
        return self._rate / samples if samples else None

    def _what_if(
        self, changed: Profile, change: str, code: str | None, resources: Resources | None = None
    ) -> WhatIf:
        """Predicts the gain if the loader had the `changed` costs, up to the ceiling."""
        rate = predict(changed, resources or self._resources, [self._trial.settings])[0]
        freed_s = self._profile.all_cpu_s - changed.all_cpu_s
        return WhatIf(
            change=change,
            code=code,
            gain=min(float(rate) / self._batches_per_s, self._ceiling / self._rate),
            measured=False,
            cores_freed=freed_s * (self._steps_per_s or self._batches_per_s),
        )
