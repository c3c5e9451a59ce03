"""What-ifs that the queue model predicts: a stage removed, faster storage, or more cores."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from ddp_bench import units
from ddp_bench.diagnosis.function_names import COLLATING, DECODING, READING
from ddp_bench.diagnosis.stage_costs import StageCosts
from ddp_bench.diagnosis.stopwatch import OTHER
from ddp_bench.model.simulate import predict
from ddp_bench.schema.profile import Profile, Resources
from ddp_bench.schema.run import Breakdown, WhatIf
from ddp_bench.schema.trial import Trial
from ddp_bench.search.space import Space

WORTH_SAYING = 1.05  # the least gain of any advice
SEND_UINT8 = "Send the images as uint8, and convert and normalize them on the device."
_UINT8_CODE = """\
# In the Compose, in place of the conversion to floats and Normalize(mean, std):
transforms.PILToTensor()

# In the training step:
images = transforms.functional.normalize(images.to(device, non_blocking=True) / 255, mean, std)"""
_MOST_WORKERS = 256
_MOST_STAGES = 3


def best_first(what_ifs: Iterable[WhatIf]) -> tuple[WhatIf, ...]:
    worthwhile = (what_if for what_if in what_ifs if what_if.gain >= WORTH_SAYING)
    return tuple(sorted(worthwhile, key=lambda what_if: -what_if.gain))


def with_uint8_note(change: str, trial: Trial) -> str:
    """A change that sends uint8 moves work to the device, which an emulated step leaves out."""
    if not trial.step.startswith("emulated"):
        return change
    note = "the emulated step does not convert uint8, as a GPU would in well under a millisecond"
    return f"{change.removesuffix('.')} ({note})."


def cores_per_gpu(batch_cpu_s: float, resources: Resources) -> float | None:
    """The cores that keep the step fed, with at least one for the step itself."""
    if not resources.step_s:
        return None
    return batch_cpu_s / resources.step_s + max(1.0, resources.step_cpu_s / resources.step_s)


class Predictor:
    """Each gain is a ratio of two predictions, so that the model's bias on this job cancels."""

    def __init__(
        self, trial: Trial, profile: Profile, resources: Resources, ceiling: float | None
    ) -> None:
        self._trial, self._profile, self._resources = trial, profile, resources
        self._rate = trial.samples_per_s or 0.0
        self._ceiling = max(ceiling or math.inf, self._rate)
        self._batches_per_s = float(predict(profile, resources, [trial.settings])[0])

    def what_ifs(self, breakdown: Breakdown) -> Iterator[WhatIf]:
        """All but more cores keep the loader's settings as they are."""
        profile, costs = self._profile, StageCosts(self._profile, breakdown)
        if costs.float_stages:
            change = with_uint8_note(SEND_UINT8, self._trial)
            yield self._with(costs.sent_as_uint8(), change, _UINT8_CODE)
        costliest = sorted(costs.cpu, key=costs.cpu.__getitem__, reverse=True)
        for stage in costliest[:_MOST_STAGES]:
            # Without a crop the later stages would cost more, which the breakdown cannot show.
            stays = stage in (OTHER, READING, *costs.float_stages) or stage.endswith("Crop")
            if not stays and not costs.mostly_waits(stage):
                yield self._with(costs.without({stage: 1.0}), _removal(stage))

        stage = max(costs.wait, key=costs.wait.__getitem__, default=OTHER)
        where = "" if stage in (OTHER, READING) else f" in {stage}"
        change = f"Use faster storage, such as a local disk, so that no sample waits{where}."
        yield self._with(profile.without_storage(), change)
        if self._trial.bottleneck == "stalls":
            change = "Make the rare slow samples as quick as the others."
            yield self._with(profile.without_stalls(), change)
        yield from self._more_cores()

    @cached_property
    def rates_by_cores(self) -> dict[int, float]:
        """The best samples/s with the node's cores, and with 2, 4 and 8 times as many."""
        profile, resources, settings = self._profile, self._resources, self._trial.settings
        node_cores = max(1, round(resources.cores * resources.sharing))
        workers_per_core = max(1.0, profile.making_s / max(profile.all_cpu_s, 1e-6))
        rates = {}
        for cores in (node_cores * factor for factor in (1, 2, 4, 8)):
            larger = replace(resources, cores=cores / resources.sharing)
            full = larger.cores * workers_per_core
            wanted = (full - 2, full - 1, full, 1.5 * full, 2 * full)
            counts = sorted({min(_MOST_WORKERS, max(1, math.ceil(count))) for count in wanted})
            space = Space(larger.cores, pin=settings.pin_memory)
            best = predict(profile, larger, [settings, *space.at(counts, depths=[4])]).max()
            rates[cores] = min(self._ceiling, self._rate * float(best) / self._batches_per_s)
        return rates

    def _more_cores(self) -> Iterator[WhatIf]:
        # A loader that leaves cores unused, as a stream with one shard must, needs no more.
        if self._trial.settings.num_workers >= self._resources.cores * 0.6 - 1:
            (_, now), (cores, doubled), *_ = self.rates_by_cores.items()
            change = f"Run on {units.count(cores, 'core')} a node, twice as many, and tune again."
            yield WhatIf(change=change, gain=doubled / now, measured=False)

    def _with(self, changed: Profile, change: str, code: str | None = None) -> WhatIf:
        gain = predict(changed, self._resources, [self._trial.settings])[0] / self._batches_per_s
        samples = (self._trial.batch_size or 0) * self._trial.world_size
        batches_per_s = self._rate / samples if samples else self._batches_per_s
        freed = (self._profile.all_cpu_s - changed.all_cpu_s) * batches_per_s
        return WhatIf(
            change=change,
            code=code,
            gain=min(float(gain), self._ceiling / self._rate),
            measured=False,
            cores_freed=freed,
        )


def _removal(stage: str) -> str:
    if stage == DECODING:
        return "Store the images decoded, as arrays, which takes several times the disk space."
    if stage == COLLATING:
        return "Take the work out of the collate function, by doing it once ahead of time."
    if stage.startswith("Rand") or stage == "ColorJitter":  # which cannot be done ahead of time
        return f"Drop {stage}, if training can do without it."
    return f"Take {stage} out of the loader, by doing its work once ahead of time."
