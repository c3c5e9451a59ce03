"""Dropping a dataset's files from the page cache, which needs no privilege."""

import os
from collections.abc import Callable, Iterable

from ddp_bench.base.suppression import suppress


def drop_files(paths: Iterable[str], tick: Callable[[], None]) -> None:
    for path in paths:
        tick()
        with suppress(OSError):  # an unreadable file is the dataset's to report
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.fdatasync(descriptor)  # only clean pages can be dropped
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(descriptor)
