"""Serves `soundfile.read` from the cache."""

import functools
import inspect
import io
import sys
from typing import Any

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.arrays import add_array, layout_of, read_array
from ddp_bench.loader.decoded.hooking import SERVING, Hook, are_plain, hooks_everywhere
from ddp_bench.loader.decoded.sources import source_of
from ddp_bench.loader.decoded.store import key_of

_PARTS = {"frames", "start", "stop"}  # the arguments that ask for a part of the recording


def hooks() -> list[Hook]:
    return hooks_everywhere(sys.modules["soundfile"], "read", _with_cache)


def _with_cache(stock: Any) -> Any:
    """Wraps `soundfile.read`. An entry also keeps the sample rate, and where the read ended."""
    library: Any = sys.modules["soundfile"]
    versions = library.__version__, library.__libsndfile_version__
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def read(*args: Any, **kwargs: Any) -> Any:
        store = SERVING.store
        arguments = dict[str, Any]()
        source = None
        with suppress_in_script(TypeError):
            arguments = signature.bind(*args, **kwargs).arguments
        file = arguments.pop("file", None)
        # To soundfile, bytes are a path and not the data.
        if store and are_plain(*arguments.values()) and type(file) is not bytes:
            source = source_of(store, file)
        if not (store and source) or source.start == b"RIFF":  # a WAV file needs no decoding
            return stock(*args, **kwargs)
        key = key_of(source.digest, "soundfile", versions, arguments)
        if entry := store.find_counted(key):
            sample_rate, position = layout_of(entry).extra
            if type(file) is io.BytesIO:
                file.seek(position)
            return read_array(store, entry), sample_rate
        samples, sample_rate = stock(*args, **kwargs)
        is_whole = all(
            arguments[n] == signature.parameters[n].default for n in _PARTS & {*arguments}
        )
        if (is_whole or store.was_asked_before(key)) and source.is_unchanged():
            position = file.tell() if type(file) is io.BytesIO else 0
            add_array(store, key, samples, (sample_rate, position), audio=True)
        return samples, sample_rate

    return read
