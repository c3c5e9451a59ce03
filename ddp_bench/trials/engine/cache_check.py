"""Checks a cached answer against the pipeline as it is now. No key can see everything."""

import statistics
from collections.abc import Sequence

from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.safety.memory_budget import MemoryBudget
from ddp_bench.loader.safety.policy import SafetyPolicy
from ddp_bench.loader.safety.streams import isolated_repeats
from ddp_bench.trials.engine.answers import Answer
from ddp_bench.trials.engine.request import TuningRequest
from ddp_bench.trials.ranks.control_group import ControlGroup

_RATIO = 1.4  # a change in a sample's cost from which the answer is no longer trusted
_FIRST_READ_NOISE_S = 3e-4  # two first reads of a sample may differ by this much
_SECOND_READ_NOISE_S = 4e-5  # and two repeated reads by this much


def evidence(specs: Sequence[LoaderSpec]) -> list[Answer]:
    """What to store with an answer, for `still_holds`: each rank's probe, in brief."""
    return [
        {"read_s": spec.facts.read_s, "reread_s": spec.facts.reread_s, "kind": _behaviour(spec)}
        for spec in specs
    ]


def still_holds(
    answer: Answer, request: TuningRequest, specs: Sequence[LoaderSpec], ranks: ControlGroup
) -> bool:
    """Whether the cached setting is still safe, fits, and meets the same costs. Call it on every
    rank, with the same answer and specs."""
    try:
        pairs = zip(answer["evidence"], evidence(specs), strict=True)
        if not all(_alike(then, now) for then, now in pairs):
            return False
    except (KeyError, TypeError, ValueError):  # a damaged entry
        return False
    settings = Settings(**answer["settings"])
    safety = SafetyPolicy(
        specs, lambda: next(filter(None, ranks.gather(isolated_repeats(request.loader))), None)
    )
    memory = MemoryBudget(specs, request.max_memory)
    return not (memory.lacks(settings) or safety.objection(settings))


def _behaviour(spec: LoaderSpec) -> list[bool]:
    """Which of the probe's findings are present, to compare with those of another day."""
    facts = spec.facts
    found = (
        facts.fork_problem,
        facts.error,
        facts.shared_file,
        facts.unverified_generator,
        facts.repeats_each_epoch,
        facts.repeats_in_workers,
        facts.caches,
    )
    return [bool(each) for each in found]


def _alike(then: Answer, now: Answer) -> bool:
    """Whether one rank's dataset behaves and costs as it did."""
    if then["kind"] != now["kind"] or not (then["read_s"] and now["read_s"]):
        return False
    first_alike = _costs_alike(then["read_s"], now["read_s"], _FIRST_READ_NOISE_S)
    return first_alike and _costs_alike(then["reread_s"], now["reread_s"], _SECOND_READ_NOISE_S)


def _costs_alike(then: Sequence[float], now: Sequence[float], noise_s: float) -> bool:
    """Whether the reads take about as long as they did. The probe always reads the same samples."""
    pairs = list(zip(then, now, strict=False))
    pairs = pairs[1:] or pairs  # the first read also warms the code up
    changes = [max(pair) - _RATIO * min(pair) - noise_s for pair in pairs]
    return not changes or statistics.mean(changes) <= 0
