"""Asking CUDA itself which GPUs it would show, and in what order.

This runs as a script in a process of its own: one that has started CUDA cannot hand it on to the
children that it forks.
"""

import ctypes
import subprocess
import sys
import uuid


def cuda_uuids() -> list[str] | None:
    """The visible GPUs' UUIDs in CUDA's order; None if CUDA cannot say."""
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(command, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").split()


def _write_uuids() -> None:
    """Prints each visible GPU's UUID. A call of CUDA's driver returns 0 if it succeeds."""
    cuda = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    device = ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(raw, device):
            sys.exit(1)
        sys.stdout.write(f"GPU-{uuid.UUID(bytes=raw.raw)}\n")


if __name__ == "__main__":
    _write_uuids()
