"""Finds, inspects and resets the random generators that a dataset draws from."""

import gc
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ddp_bench.checks.audit.evidence import LOCAL
from ddp_bench.loader.inspection.as_worker import seed_global_generators
from ddp_bench.loader.inspection.digest import digest
from ddp_bench.loader.inspection.generators import generator_states, is_generator, own_generators
from ddp_bench.loader.inspection.references import attributes, reachable

FROZEN_SEED = 7_919_003  # one that no user's code starts from


def dataset_generators(dataset: Any) -> dict[str, Any]:
    """The random generators that the dataset refers to, by name."""
    return dict(own_generators(reachable([("dataset", dataset)])))


def local_generators() -> dict[str, Any]:
    """The random generators in the variables of a running `__iter__`, or any Python generator."""
    found: dict[str, Any] = {}
    for running in gc.get_objects():  # few: a fork freezes those that it inherits
        if type(running) is not types.GeneratorType or running.gi_frame is None:
            continue
        for name, value in running.gi_frame.f_locals.items():
            for part in filter(is_generator, [value, *attributes(value).values()]):
                if all(part is not known for known in found.values()):
                    label = f"{LOCAL}{name} in {running.__qualname__}"
                    while label in found:
                        label += "'"
                    found[label] = part
    return found


def states_of(generators: dict[str, Any]) -> dict[str, bytes]:
    """A digest of the state of each of these generators, and of the three global ones."""
    return {
        "torch's global generator": digest(torch.get_rng_state()),
        "NumPy's global generator": digest(np.random.get_state()),
        "Python's global generator": digest(hash(random.getstate()[1])),
        **generator_states(list(generators.items())),
    }


def freeze(generators: Iterable[Any], seed: int = FROZEN_SEED) -> None:
    """Resets these generators and the global ones.

    Done before every sample, that turns a random augmentation into a fixed one, so that two reads
    of a sample are equal.
    """
    seed_global_generators(seed)
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)
