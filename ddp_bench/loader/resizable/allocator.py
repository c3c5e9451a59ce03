"""Has a worker's allocator keep what it frees between samples.

glibc gives a large block back to the kernel when it is freed, so each image's memory is mapped,
faulted in and zeroed again. That is an eighth of the CPU time of an ImageNet pipeline.
"""

import ctypes
import os

# The numbers of two of mallopt's parameters.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_KEPT_BYTES = 2**29  # a worker never keeps more than it once had in use
_LARGEST_BLOCK_BYTES = 2**25  # the most that glibc allows


def keep_freed_memory() -> None:
    """A `Setup`. It leaves alone an allocator that the user has configured."""
    configured = any(name.startswith("MALLOC_") and "ARENA" not in name for name in os.environ)
    if not (configured or "malloc" in os.environ.get("GLIBC_TUNABLES", "")):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES)
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
