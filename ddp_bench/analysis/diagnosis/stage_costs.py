"""A loader's profile as it would be without some stages of the breakdown."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ddp_bench.base.records.profile import Profile
from ddp_bench.base.records.run import Breakdown, Stage
from ddp_bench.base.records.stacks import COLLATING, GARBAGE
from ddp_bench.base.records.trace import Array

# The share of each stage that goes when images are sent as uint8. ToTensor also copies the
# pixels out of Pillow, which stays.
_FLOAT_STAGES = {"ToTensor": 0.75, "ToDtype": 1.0, "ConvertImageDtype": 1.0, "Normalize": 1.0}
# The fields of a Profile that are costs of passing a batch on.
_HANDOFF = "send_s", "receive_s", "receive_busy_s", "receive_cpu_s", "pin_s"
_NEARLY_ALL = 0.9
_SAMPLING_ERROR = 2.0  # the factor by which a short stage's sampled time may be too high
_SMALLEST_HANDOFF_S = 5e-4  # what a batch of any size costs to pass on


class StageCosts:
    """Says what share of a batch's CPU time, and of its waiting, each stage takes.

    A `Profile` has a batch's total costs, which were timed. A `Breakdown` splits a sample's time
    into stages, such as decoding or one transform, by sampling the stack. Only the breakdown's
    proportions are used here, and the profile gives the amounts.
    """

    def __init__(self, profile: Profile, breakdown: Breakdown) -> None:
        self._profile = profile
        cpu_s = {stage: stage.cpu_s for stage in breakdown.stages}
        self.wait = _shares({stage: stage.seconds_per_sample - cpu_s[stage] for stage in cpu_s})
        for stage, share in _shares(cpu_s).items():
            if stage.name == COLLATING and _is_counted_as_sending(share, profile):
                del cpu_s[stage]
        self.cpu = _shares(cpu_s)

    def without(self, removed: Mapping[Stage, float]) -> Profile:
        """Returns the profile without some stages. `removed` has the share of each that goes."""

        def share_left(shares: dict[Stage, float]) -> float:
            gone = sum(shares.get(stage, 0.0) * part for stage, part in removed.items())
            return max(0.0, 1 - gone)

        cpu = share_left(self.cpu)
        wait = share_left(self.wait)
        profile = self._profile
        # To receive a tensor, the rank asks a thread of the worker for its file descriptor. That
        # thread needs the worker's GIL, so this part of the time shrinks with the worker's load.
        # The rest is the rank's own CPU time, and about as much again for the exchange itself.
        own_s = min(profile.receive_s, 2 * profile.receive_cpu_s)
        # Garbage collection falls on a few batches, so its time is taken from the longest ones.
        rare = any(stage.name == GARBAGE and part for stage, part in removed.items())
        return replace(
            profile,
            receive_s=own_s + (profile.receive_s - own_s) * cpu,
            cpu_s=_longest_cut(profile.cpu_s, cpu) if rare else profile.cpu_s * cpu,
            slower_cpu_s=profile.slower_cpu_s * cpu,
            side_cpu_s=profile.side_cpu_s * cpu,
            receive_busy_s=profile.receive_busy_s * cpu,
            wait_s=profile.wait_s * wait,
            slower_wait_s=profile.slower_wait_s * wait,
        )

    @property
    def float_stages(self) -> list[Stage]:
        """The torchvision transforms that turn uint8 images into normalized floats."""
        found = [stage for stage in self.cpu if stage.name in _FLOAT_STAGES]
        return found if any(stage.name != "Normalize" for stage in found) else []

    def sent_as_uint8(self) -> Profile:
        """Returns the profile without the float stages, and with a quarter of the bytes to pass
        on."""
        parts = _FLOAT_STAGES | {COLLATING: 0.75}
        return with_fewer_bytes(self.without({s: parts.get(s.name, 0.0) for s in self.cpu}))


def with_fewer_bytes(profile: Profile) -> Profile:
    """Returns the profile with a quarter of the bytes to send, receive and pin."""
    return replace(profile, **{name: _quarter(getattr(profile, name)) for name in _HANDOFF})  # type: ignore[arg-type]


def with_one_tensor(profile: Profile) -> Profile:
    """Returns the profile with the handoff of a batch that is one small tensor."""
    least = {name: min(getattr(profile, name), _SMALLEST_HANDOFF_S) for name in _HANDOFF}
    return replace(profile, **least)  # type: ignore[arg-type]


def _is_counted_as_sending(share: float, profile: Profile) -> bool:
    """Whether collating, which takes this share of the breakdown, is in the profile's `send_s`.

    Torch's default collate function writes to shared memory, and a profile counts that as sending
    and not as making. A collate function that does work of its own is counted as making.
    """
    if share > _NEARLY_ALL:  # too little else was sampled to work out the time that it takes
        return True
    # If it is not in the time for making, that time is the other stages', which gives its own.
    collating_s = profile.mean_cpu_s * share / (1 - share)
    return collating_s <= _SAMPLING_ERROR * profile.send_s


def _shares(seconds: dict[Stage, float]) -> dict[Stage, float]:
    total_s = sum(seconds.values())
    return {stage: part_s / total_s for stage, part_s in seconds.items()} if total_s > 0 else {}


def _longest_cut(seconds: Array, share: float) -> Array:
    """Caps the longest batches at one level, chosen so that `share` of the total time is left."""
    levels = np.sort(np.append(seconds, 0.0))
    # `totals[i]` is the sum of all batches, if they are capped at `levels[i]`.
    totals = levels.cumsum() + levels * np.arange(len(levels))[::-1]
    return np.asarray(np.minimum(seconds, np.interp(share * totals[-1], totals, levels)))


def _quarter(handoff_s: float) -> float:
    """Cuts to a quarter the part of a handoff that grows with the batch's size."""
    return handoff_s - 0.75 * max(0.0, handoff_s - _SMALLEST_HANDOFF_S)
