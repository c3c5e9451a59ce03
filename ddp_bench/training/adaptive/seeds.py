"""Gives each batch a seed of its own, so that its random draws do not depend on who makes it."""

import ctypes
import hashlib
import random
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

_FIRST_BATCHES = 32
_WATCH_INTERVAL_S = 0.02
_MT19937_BYTES = 624 * 4 + 4  # the key and the position


def batch_seed(base_seed: int, rank: int, epoch: int, number: int) -> int:
    """`epoch` counts the epochs that shared this base seed, as those of persistent workers do."""
    name = b"%d %d %d %d" % (base_seed, rank, epoch, number)
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little") >> 1


def seed_globals(seed: int) -> None:
    """Seeds the generators that a DataLoader's worker seeds, but not CUDA's."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])


class GlobalRandomState:
    """A copy of the state of torch's, Python's and NumPy's global generators."""

    def __init__(self) -> None:
        self._torch = torch.default_generator.get_state()
        self._python = random.getstate()
        self._numpy = _numpy_state()

    def has_moved(self) -> bool:
        return (
            self._numpy != _numpy_state()
            or self._python != random.getstate()
            or not self._torch.equal(torch.default_generator.get_state())
        )

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        random.setstate(self._python)
        generator = get_bit_generator()
        if isinstance(self._numpy, bytes):
            ctypes.memmove(generator.ctypes.state_address, self._numpy, _MT19937_BYTES)
        else:
            generator.state = self._numpy


def _numpy_state() -> Any:
    generator = get_bit_generator()
    if type(generator) is np.random.MT19937:  # its `state` takes a hundred times as long
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return generator.state


class SeededCalls:
    """Makes batches in the training process with the draws that a worker would make, and leaves
    the process's own generators as they were.

    Seeding and restoring take 0.2 ms. If the first batches draw nothing, later ones are only
    watched, at most 50 a second, and one that does draw is made again.
    """

    def __init__(self) -> None:
        self._calls, self._draws, self._watch_at = 0, False, 0.0

    def __call__(self, seed: int, make: Callable[[], Any]) -> Any:
        self._calls += 1
        quiet, now = self._calls > _FIRST_BATCHES and not self._draws, time.monotonic()
        # Off the main thread, restoring would undo the draws that the step makes meanwhile.
        if (
            quiet and now < self._watch_at
        ) or threading.current_thread() != threading.main_thread():
            return make()
        self._watch_at = now + _WATCH_INTERVAL_S
        state = GlobalRandomState()
        if quiet:
            try:
                batch = make()
            except Exception:
                if not state.has_moved():
                    raise
            else:
                if not state.has_moved():
                    return batch
            state.restore()
        numpy_state = np.random.get_state(legacy=False)  # with the normal variate that it caches
        seed_globals(seed)
        seeded = None if self._draws else GlobalRandomState()
        try:
            return make()
        finally:
            self._draws = seeded is None or seeded.has_moved()
            state.restore()
            np.random.set_state(numpy_state)
