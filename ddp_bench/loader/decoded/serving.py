"""Puts the cache behind the decoders of a process that makes batches.

In a worker the hooks stay in. In the training process of a script with no workers, they are in only
while a batch is being made, so that the rest of the script finds each library as it is.
"""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.hooking import SERVING, Hook
from ddp_bench.loader.decoded.store import Store
from ddp_bench.loader.hooks import recorder

# The module of ours that serves each library. It is loaded once the dataset has imported that.
_DECODERS = {
    "PIL.Image": "pillow",
    "cv2": "opencv",
    "soundfile": "soundfile",
    "torchvision.io.image": "torchvision_images",
    "torchcodec.decoders._image_decoders": "torchcodec_images",
    "torchcodec.decoders._audio_decoder": "torchcodec_audio",
    "torchcodec.decoders._video_decoder": "torchcodec_video",
}
_waiting = dict(_DECODERS)  # the libraries that have not been imported yet
_hooks: list[Hook] = []  # for those that have


def use_cache(path: Path) -> None:
    """A `recorder.Setup`, which has this process use the cache at `path` for its batches."""
    recorder.listen("decoded", lambda: _Server(path))


def put_hooks_in(store: Store) -> None:
    """Has every decoder that the process has imported so far use the store."""
    for library in [name for name in _waiting if name in sys.modules]:
        with suppress_in_script(Exception):  # another version of it, which then just decodes
            decoder = importlib.import_module(f"{__package__}.{_waiting.pop(library)}")
            _hooks.extend(decoder.hooks())
    for hook in _hooks:
        hook.put_in()
    SERVING.store = store


def take_hooks_out() -> None:
    SERVING.store = None
    for hook in _hooks:
        hook.take_out()


os.register_at_fork(after_in_child=take_hooks_out)


class _Server:
    """The `recorder.BatchListener` that puts the hooks in and takes them out."""

    def __init__(self, path: Path) -> None:
        self._store = Store(os.open(path, os.O_RDWR))

    def began(self, indices: Any) -> None:
        put_hooks_in(self._store)

    def ended(self, batch: Any) -> None:
        if recorder.worker_id() is None:
            take_hooks_out()
        if self._store.hits or self._store.misses:
            with suppress_in_script(OSError):
                self._store.write_counts()
