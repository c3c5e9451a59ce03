"""Builds TorchCodec's decoders without opening their files, for as long as the cache serves them.

Opening a video scans all of it, which can cost more than decoding a clip. So the cache keeps the
attributes that the constructor sets, such as `metadata`. A later decoder of the same bytes gets
those, and is really opened only when something first uses its `_decoder`.
"""

import functools
import io
import os
import pickle
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torchcodec

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.hooking import SERVING, are_plain
from ddp_bench.loader.decoded.sources import Source, source_of
from ddp_bench.loader.decoded.store import Store, key_of

_HANDLE = "_decoder"  # the attribute in which TorchCodec keeps the open file
_SERVED = weakref.WeakKeyDictionary[Any, "Served"]()


class Served:
    """What we know of one decoder object."""

    def __init__(self, key: bytes, source: Source, given: Any, options: dict[str, Any]) -> None:
        self.key = key
        self.source = source
        self.options = options
        # The modules that serve videos and audio fill in the next three.
        self.requests: list[Any] = []  # those that its next result may depend on
        self.key_frames: list[int] | None = None  # of a video; empty if they cannot be known
        self.when_opened: Callable[[Any], None] = lambda decoder: None
        self._given = given.getvalue() if type(given) is io.BytesIO else given
        self._descriptor: int | None = None

    def hold_file(self) -> None:
        """Keeps the file open, as the decoder would have, since the script may delete it."""
        if self.source.path:
            self._descriptor = os.open(self.source.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def what_to_open(self) -> Any:
        """What to give the real constructor: the original file, even if its path has been
        reused."""
        if self._descriptor is not None and not self.source.is_unchanged():
            return f"/proc/self/fd/{self._descriptor}"
        return self.source.path or self._given


def served(decoder: Any) -> tuple[Store, Served] | None:
    """The store and our record of the decoder, if the cache is serving it now."""
    store = SERVING.store
    record = _SERVED.get(decoder) if store and isinstance(decoder, Hashable) else None
    return (store, record) if store and record else None


def is_open(decoder: Any) -> bool:
    return _HANDLE in vars(decoder)


def cached_constructor(kind: type) -> Any:
    """An `__init__` for VideoDecoder or AudioDecoder that opens no file which the cache knows.

    It also gives the class what such a decoder needs to open itself later.
    """
    stock_init = vars(kind)["__init__"]
    library = kind.__name__, torchcodec.__version__

    class OpensOnFirstUse:
        """Stands on the class as `_decoder`. Python asks it only while an object has none."""

        def __get__(self, instance: Any, owner: type) -> Any:
            if instance is None or not (record := _SERVED.get(instance)):
                raise AttributeError(_HANDLE)
            twin: Any = object.__new__(kind)
            stock_init(twin, record.what_to_open(), **record.options)
            vars(instance)[_HANDLE] = vars(twin)[_HANDLE]
            record.when_opened(instance)
            return vars(instance)[_HANDLE]

    @functools.wraps(stock_init)
    def init(self: Any, source: Any, **options: Any) -> None:
        store = SERVING.store
        may_serve = isinstance(self, Hashable) and not vars(self) and _decodes_plainly(options)
        known = source_of(store, source) if store and may_serve else None
        if not (store and known):
            stock_init(self, source, **options)
            return
        record = Served(key_of(known.digest, library, options), known, source, options)
        if entry := store.find(record.key):
            record.hold_file()
            vars(self).update(pickle.loads(entry.facts))
        else:
            stock_init(self, source, **options)
            with suppress_in_script(Exception):
                attributes = {name: each for name, each in vars(self).items() if name != _HANDLE}
                if known.is_unchanged():
                    store.add(record.key, pickle.dumps(attributes))
        _SERVED[self] = record

    def state(self: Any) -> dict[str, Any]:
        """A copy is unknown to us and could not open itself, so the original is opened first."""
        getattr(self, _HANDLE, None)
        return dict(vars(self))

    setattr(kind, _HANDLE, OpensOnFirstUse())
    if "__getstate__" not in vars(kind):
        setattr(kind, "__getstate__", state)  # noqa: B010
    return init


def _decodes_plainly(options: dict[str, Any]) -> bool:
    """Whether it decodes on the CPU, with no transform or frame mapping of the script's."""
    device = options.get("device") or torch.get_default_device()
    others = (each for name, each in options.items() if name not in ("device", "output_dtype"))
    return str(device) == "cpu" and are_plain(*others) and not options.get("custom_frame_mappings")
