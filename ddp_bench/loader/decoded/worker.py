"""Puts the cache behind a worker's image decoders."""

import os
import sys
from pathlib import Path
from typing import Any

from ddp_bench.base.suppression import suppress
from ddp_bench.loader.decoded import opencv, pillow
from ddp_bench.loader.decoded.store import ImageStore
from ddp_bench.loader.hooks import recorder


class _CachingWorker:
    """A `recorder.BatchListener`. It imports no decoder that the dataset does not."""

    def __init__(self, path: Path) -> None:
        self._store = ImageStore(os.open(path, os.O_RDWR))
        self._waiting = {"PIL.ImageFile": pillow.install, "cv2": opencv.install}

    def began(self, indices: Any) -> None:
        for module in [name for name in self._waiting if name in sys.modules]:
            with suppress(Exception):  # its images are just decoded
                self._waiting.pop(module)(self._store)

    def ended(self, batch: Any) -> None:
        if self._store.hits or self._store.misses:
            with suppress(OSError):
                self._store.write_counts()


def use_cache(path: Path) -> None:
    recorder.listen("decoded", lambda: _CachingWorker(path))
