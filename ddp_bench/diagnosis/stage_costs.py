"""A loader's profile as it would be without some stages of the breakdown."""

from collections.abc import Mapping
from dataclasses import replace

from ddp_bench.diagnosis.function_names import COLLATING
from ddp_bench.schema.profile import Profile
from ddp_bench.schema.run import Breakdown

# The share of each stage that goes when images are sent as uint8. ToTensor also copies the
# pixels out of Pillow, which stays.
_FLOAT_STAGES = {"ToTensor": 0.75, "ToDtype": 1.0, "ConvertImageDtype": 1.0, "Normalize": 1.0}
_SMALLEST_HANDOFF_S = 5e-4  # what a batch of any size costs to pass on


class StageCosts:
    """Each stage's share of a batch's CPU time, and of its waiting. The breakdown ran alone and
    briefly, so only its proportions are used, and the profile gives the amounts."""

    def __init__(self, profile: Profile, breakdown: Breakdown) -> None:
        self._profile = profile
        wall_s = {stage.name: stage.seconds_per_sample for stage in breakdown.stages}
        cpu_s = wall_s | {
            stage.name: min(stage.cpu_seconds_per_sample, stage.seconds_per_sample)
            for stage in breakdown.stages
            if stage.cpu_seconds_per_sample is not None
        }
        self.wait = _shares({name: wall_s[name] - cpu_s[name] for name in wall_s})
        # The default collate function writes to shared memory, which a profile counts as sending.
        collating = _shares(cpu_s).get(COLLATING, 0.0)
        if collating * profile.mean_cpu_s <= 2 * profile.send_s * (1 - collating):
            cpu_s.pop(COLLATING, None)
        self.cpu = _shares(cpu_s)

    def mostly_waits(self, stage: str) -> bool:
        wait_s = self.wait.get(stage, 0.0) * float(self._profile.wait_s.mean())
        return wait_s > self.cpu.get(stage, 0.0) * self._profile.mean_cpu_s

    def without(self, removed: Mapping[str, float]) -> Profile:
        """`removed` is the share of each stage that goes."""
        cpu, wait = (
            max(0.0, 1 - sum(shares.get(name, 0.0) * part for name, part in removed.items()))
            for shares in (self.cpu, self.wait)
        )
        profile = self._profile
        return replace(
            profile,
            cpu_s=profile.cpu_s * cpu,
            slower_cpu_s=profile.slower_cpu_s * cpu,
            side_cpu_s=profile.side_cpu_s * cpu,
            wait_s=profile.wait_s * wait,
            slower_wait_s=profile.slower_wait_s * wait,
        )

    @property
    def float_stages(self) -> set[str]:
        """The torchvision transforms that turn uint8 images into normalized floats."""
        found = self.cpu.keys() & _FLOAT_STAGES.keys()
        return found if found - {"Normalize"} else set()

    def sent_as_uint8(self) -> Profile:
        """Without those transforms, and with a quarter of the bytes to collate, send and pin."""
        profile = self.without({**_FLOAT_STAGES, COLLATING: 0.75})
        return replace(profile, send_s=_quarter(profile.send_s), pin_s=_quarter(profile.pin_s))


def _shares(seconds: dict[str, float]) -> dict[str, float]:
    total_s = sum(seconds.values())
    return {name: part_s / total_s for name, part_s in seconds.items()} if total_s > 0 else {}


def _quarter(handoff_s: float) -> float:
    return handoff_s - 0.75 * max(0.0, handoff_s - _SMALLEST_HANDOFF_S)
