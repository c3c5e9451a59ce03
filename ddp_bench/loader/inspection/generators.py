"""Finds the random generators that a dataset owns. A worker's start does not seed these."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ddp_bench.loader.inspection.digest import digest
from ddp_bench.loader.inspection.references import Named


def own_generators(objects: Iterable[Named]) -> list[Named]:
    """Picks the generators out of `objects`, and numbers any that have the same name."""
    named: dict[str, Any] = {}
    for path, part in objects:
        if is_generator(part):
            named[f"{path} #{len(named)}" if path in named else path] = part
    return list(named.items())


def is_generator(part: Any) -> bool:
    """Whether it is a random generator that a worker's start does not seed."""
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    seeded = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
    if not issubclass(type(part), kinds) or isinstance(part, random.SystemRandom):
        return False
    on_cpu = not isinstance(part, torch.Generator) or part.device.type == "cpu"
    return on_cpu and all(part is not other for other in seeded)


def generator_states(generators: Sequence[Named]) -> dict[str, bytes]:
    """A digest of each generator's state, by its name, to tell whether it has been drawn from."""
    return {name: digest(_state(generator)) for name, generator in generators}


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return hash(generator.getstate()[1])
    return generator.get_state()
