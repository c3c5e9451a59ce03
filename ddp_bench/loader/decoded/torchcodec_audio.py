"""Serves TorchCodec's `AudioDecoder` from the cache. Hugging Face and torchaudio both use it.

What a lossy codec or a resampler returns can depend on what the same decoder was asked before. So
an entry's key holds all of the decoder's requests so far, and a decoder that is opened late first
repeats those that the cache has answered.
"""

import functools
import sys
from typing import Any

from torchcodec import AudioSamples
from torchcodec.decoders import AudioDecoder

from ddp_bench.loader.decoded.arrays import add_array, layout_of, read_tensor
from ddp_bench.loader.decoded.hooking import Hook, are_plain, is_own_function
from ddp_bench.loader.decoded.store import key_of
from ddp_bench.loader.decoded.unopened import cached_constructor, is_open, served

_MOST_REQUESTS = 4  # a decoder that is asked more often is one that the dataset keeps open


def hooks() -> list[Hook]:
    """The hooks for the decoder's constructor, and for the method that all its reads go through."""
    stock_init = AudioDecoder.__init__
    stock_get = AudioDecoder.get_samples_played_in_range
    module = sys.modules[AudioDecoder.__module__]
    if not (is_own_function(stock_init, module) and is_own_function(stock_get, module)):
        return []

    @functools.wraps(stock_get)
    def get_samples(self: Any, start_seconds: Any = 0.0, stop_seconds: Any = None) -> Any:
        request = start_seconds, stop_seconds
        found = served(self)
        if not found:
            return stock_get(self, *request)
        store, record = found
        if len(record.requests) >= _MOST_REQUESTS:
            return stock_get(self, *request)
        record.requests.append(request)
        if not all(are_plain(*each) for each in record.requests):
            return stock_get(self, *request)
        key = key_of(record.key, record.requests)
        if not is_open(self) and (entry := store.find(key)):
            store.hits += 1
            record.when_opened = functools.partial(repeat, list(record.requests))
            return AudioSamples(read_tensor(store, entry), *layout_of(entry).extra)
        store.misses += 1
        samples = stock_get(self, *request)
        is_whole = not (start_seconds or stop_seconds)
        if (is_whole or store.was_asked_before(key)) and record.source.is_unchanged():
            extra = samples.pts_seconds, samples.duration_seconds, samples.sample_rate
            add_array(store, key, samples.data, extra, audio=True)
        return samples

    def repeat(requests: list[Any], decoder: Any) -> None:
        """Brings a decoder that was opened late to the state that these requests would have
        left."""
        for request in requests:
            stock_get(decoder, *request)

    return [
        Hook(AudioDecoder, "__init__", stock_init, cached_constructor(AudioDecoder)),
        Hook(AudioDecoder, "get_samples_played_in_range", stock_get, get_samples),
    ]
