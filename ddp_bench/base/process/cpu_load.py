"""Uses CPU time on purpose, for the synthetic dataset and the emulated step."""

import hashlib
import time

_BLOCK = bytes(8192)  # long enough for hashlib to release the GIL, as decoders and kernels do


def spend_cpu(seconds: float) -> None:
    """Works for so many seconds of CPU time, which takes longer on a core that is shared."""
    until = time.thread_time() + seconds
    while seconds > 0 and time.thread_time() < until:
        hashlib.md5(_BLOCK, usedforsecurity=False)
