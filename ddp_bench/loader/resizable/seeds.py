"""Seeds each batch, so that its random draws do not depend on which worker makes it.

Torch, `random` and NumPy are seeded separately, each from the batch's number and a key. The key is
a digest of that generator's state in worker 0, just after `worker_init_fn`. So generators that are
equal with the script's own loader, between ranks, epochs or runs, stay equal, and those that differ
still differ.
"""

import ctypes
import hashlib
import multiprocessing
import random

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

_KEY_BYTES = 16
_KEYS_BYTES = 3 * _KEY_BYTES
_MT19937_BYTES = 624 * 4 + 4  # NumPy's default generator keeps 624 words and a position


class SeedKeys:
    """The three keys, in shared memory. Worker 0 writes them, and every worker reads them."""

    def __init__(self) -> None:
        self._memory = multiprocessing.RawArray("B", _KEYS_BYTES + 1)  # and a 1, once written

    def write_once(self) -> None:
        """Writes this process's keys, unless they have been written."""
        if not self.read():  # a worker 0 that replaces a dead one keeps the first one's keys
            digests = (hashlib.blake2b(state, digest_size=_KEY_BYTES) for state in _states())
            self._memory[:_KEYS_BYTES] = b"".join(each.digest() for each in digests)
            self._memory[_KEYS_BYTES] = 1

    def read(self) -> bytes:
        """The keys, which are empty until they have been written."""
        return bytes(self._memory)[:_KEYS_BYTES] if self._memory[_KEYS_BYTES] else b""


def seed_batch(keys: bytes, number: int) -> None:
    """Seeds this process's three global generators for the batch with this number."""
    for_torch, for_random, for_numpy = (
        _seed(keys[start : start + _KEY_BYTES], number)
        for start in range(0, _KEYS_BYTES, _KEY_BYTES)
    )
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would seed CUDA too
    random.seed(for_random)
    np.random.seed([for_numpy & 0xFFFFFFFF, for_numpy >> 32])


def _seed(key: bytes, number: int) -> int:
    """A seed of 63 bits."""
    digest = hashlib.blake2b(b"%d" % number, key=key, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _states() -> tuple[bytes, bytes, bytes]:
    """The states of the global generators of torch, `random` and NumPy."""
    generator = get_bit_generator()
    if type(generator) is np.random.MT19937:  # reading its `state` takes a hundred times as long
        of_numpy = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    else:
        of_numpy = repr(generator.state).encode()
    of_torch = torch.default_generator.get_state().numpy().tobytes()
    return of_torch, b"%d" % hash(random.getstate()[1]), of_numpy
