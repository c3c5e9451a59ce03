"""Seeds each batch, so that its random draws do not depend on which process makes it.

Torch, `random` and NumPy are seeded separately, each from a key: a digest of its own state where
the script's loader would have begun to draw from it. So streams that are equal with that loader,
between ranks, epochs or runs, stay equal, and those that differ still differ.
"""

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

KEYS_BYTES = 3 * 16
_MT19937_BYTES = 624 * 4 + 4  # the key and the position


class _Generator(NamedTuple):
    position: Callable[[], bytes | int]  # quick, and changes with each draw
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _numpy_position() -> bytes:
    generator = get_bit_generator()
    if type(generator) is np.random.MT19937:  # its `state` takes a hundred times as long
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return repr(generator.state).encode()


_TORCH = torch.default_generator  # torch.manual_seed would seed CUDA too
_GENERATORS = (
    _Generator(
        lambda: _TORCH.get_state().numpy().tobytes(),
        _TORCH.manual_seed,
        _TORCH.get_state,
        _TORCH.set_state,
    ),
    _Generator(lambda: hash(random.getstate()[1]), random.seed, random.getstate, random.setstate),
    _Generator(
        _numpy_position,
        lambda seed: np.random.seed([seed & 0xFFFFFFFF, seed >> 32]),
        lambda: np.random.get_state(legacy=False),
        np.random.set_state,
    ),
)


class RandomPositions:
    """Where the three global generators stand now. They are numbered 0 to 2."""

    def __init__(self) -> None:
        self._positions = [generator.position() for generator in _GENERATORS]

    def moved(self) -> set[int]:
        return {n for n, each in enumerate(_GENERATORS) if each.position() != self._positions[n]}

    @cached_property
    def keys(self) -> bytes:
        texts = (b"%d" % each if isinstance(each, int) else each for each in self._positions)
        return b"".join(hashlib.blake2b(text, digest_size=16).digest() for text in texts)


def seed_batch(keys: bytes, number: int, generators: Iterable[int] = range(3)) -> None:
    for n in generators:
        digest = hashlib.blake2b(b"%d" % number, key=keys[16 * n : 16 * n + 16], digest_size=8)
        _GENERATORS[n].seed(int.from_bytes(digest.digest(), "little") >> 1)


class RankDraws:
    """The draws of one epoch of a script with no workers. Create it at `iter(loader)`.

    The first batch to draw from a generator is made in the training process, and advances that
    generator as the script's loader would. Later batches are seeded, wherever they are made. So a
    generator that the dataset never draws from is never touched.
    """

    def __init__(self) -> None:
        self.at_start = RandomPositions()
        self.seeded: set[int] = set()

    def make(self, number: int, fetch: Callable[[], Any]) -> Any:
        """Makes a batch in this process."""
        saved = {n: _GENERATORS[n].get_state() for n in self.seeded}
        before = RandomPositions()
        try:
            if saved:
                seed_batch(self.at_start.keys, number, saved)
            return fetch()
        finally:
            for n, state in saved.items():
                _GENERATORS[n].set_state(state)
            self.seeded |= before.moved()
