"""Serves TorchCodec's `VideoDecoder` from the cache, frame by frame, so that clips can overlap.

It serves the methods that ask for frames by index. A request is a hit only if the cache has all of
its frames. Otherwise TorchCodec gets the very same request, and its frames are added.

A frame does not depend on how the decoder came to it, with two exceptions. One is a variable frame
rate in the approximate seek mode. The other is that FFmpeg repairs a damaged key frame from the
frame that it decoded last, if it did not seek. So a request that steps over a key frame is served
only once that step has been seen to give the same frame as a seek does. A file that shows either
exception is not served again.
"""

import bisect
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchcodec import Frame, FrameBatch
from torchcodec.decoders import VideoDecoder

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.decoded.arrays import add_array, empty_tensor, fill, layout_of, read_tensor
from ddp_bench.loader.decoded.hooking import Hook, is_own_function
from ddp_bench.loader.decoded.store import Entry, Store, key_of
from ddp_bench.loader.decoded.unopened import Served, cached_constructor, is_open, served

# TorchCodec seeks to a key frame unless it is within the frames that the codec holds back to
# reorder them, of which the usual encoders ask for at most so many, or that its threads work on.
_REORDERED_FRAMES = 4
_ON_TIME_FRAMES = 0.1  # a frame is on time if it is shown within this share of a frame of its place
_METHODS = "__init__", "__getitem__", "get_frame_at", "get_frames_at", "get_frames_in_range"
_STOCK: dict[str, Any] = {name: vars(VideoDecoder)[name] for name in _METHODS}


def hooks() -> list[Hook]:
    module = sys.modules[VideoDecoder.__module__]
    if not all(is_own_function(method, module) for method in _STOCK.values()):
        return []
    init = cached_constructor(VideoDecoder)
    cached: list[Any] = [init, _getitem, _frame_at, _frames_at, _frames_in_range]
    return [
        Hook(VideoDecoder, name, stock, functools.wraps(stock)(ours))
        for (name, stock), ours in zip(_STOCK.items(), cached, strict=True)
    ]


def _getitem(self: Any, key: Any) -> Any:
    if served(self) and isinstance(key, numbers.Integral):
        return _frame_at(self, int(key)).data
    if served(self) and isinstance(key, slice):
        return _frames_in_range(self, key.start, key.stop, key.step).data
    return _STOCK["__getitem__"](self, key)


def _frame_at(self: Any, index: Any) -> Any:
    decode = functools.partial(_STOCK["get_frame_at"], self, index)
    return _request(self, [index], decode, is_batch=False)


def _frames_at(self: Any, indices: Any) -> Any:
    decode = functools.partial(_STOCK["get_frames_at"], self, indices)
    if torch.is_tensor(indices) and indices.ndim == 1:
        listed = indices.tolist()
    elif type(indices) is list:
        listed = indices
    else:
        listed = []  # which leaves the request to TorchCodec
    return _request(self, listed, decode, is_batch=True)


def _frames_in_range(self: Any, start: Any, stop: Any, step: Any = 1) -> Any:
    decode = functools.partial(_STOCK["get_frames_in_range"], self, start, stop, step)
    indices = range(0)
    with suppress_in_script(TypeError, ValueError):
        indices = range(len(self))[start:stop:step]
    return _request(self, indices if indices.step > 0 else [], decode, is_batch=True)


def _request(decoder: Any, given: Sequence[Any], decode: Callable[[], Any], is_batch: bool) -> Any:
    """Returns the frames with the `given` indices: from the cache, or else from `decode()`."""
    found = served(decoder)
    length = len(decoder)
    are_indices = all(isinstance(n, numbers.Integral) and -length <= int(n) < length for n in given)
    if not (found and given and are_indices):
        return decode()
    store, record = found
    video = _Video(store, record, decoder)
    indices = [int(index) % length for index in given]
    if (steps := video.steps_over_key_frames(indices)) is None:
        return decode()
    # A single frame may have other strides than the same frame in a batch.
    keys = [key_of(record.key, index, is_batch) for index in indices]
    entries = [store.find(key) for key in keys]
    unchecked = [step for step in steps if not store.find(key_of(record.key, "step", step))]
    if all(entries) and not unchecked:
        store.hits += len(entries)
        return _from_cache(store, list(filter(None, entries)), is_batch)
    store.misses += len(entries)
    result = decode()
    # Each frame is its pixels, the time at which it is shown, and its duration.
    frames = list(zip(*map(list, _columns(result)), strict=True)) if is_batch else [tuple(result)]
    pixels = {index: frame[0] for index, frame in zip(indices, frames, strict=True)}
    times = [(index, frame[1]) for index, frame in zip(indices, frames, strict=True)]
    may_add = not store.full and video.is_on_time(times) and video.check(unchecked, pixels)
    if may_add and record.source.is_unchanged():
        for key, entry, (data, *seconds) in zip(keys, entries, frames, strict=True):
            if not entry:
                add_array(store, key, data, (*seconds, result.data.stride(0)))
    return result


def _columns(batch: Any) -> tuple[Any, Any, Any]:
    return batch.data, batch.pts_seconds.tolist(), batch.duration_seconds.tolist()


def _from_cache(store: Store, entries: list[Entry], is_batch: bool) -> Any:
    """Builds the Frame or FrameBatch that TorchCodec would have returned, with its strides."""
    layouts = [layout_of(entry) for entry in entries]
    pts_seconds, duration_seconds, strides = zip(*(each.extra for each in layouts), strict=True)
    if not is_batch:
        return Frame(read_tensor(store, entries[0]), pts_seconds[0], duration_seconds[0])
    first = layouts[0]
    data = empty_tensor(first.dtype, (len(entries), *first.shape), (strides[0], *first.strides))
    for entry, target in zip(entries, data.numpy(), strict=True):
        fill(store, entry, target)
    times = (torch.tensor(each, dtype=torch.float64) for each in (pts_seconds, duration_seconds))
    return FrameBatch(data, *times)


class _Video:
    """Says whether one video's frames depend on the way by which the decoder comes to them."""

    def __init__(self, store: Store, record: Served, decoder: Any) -> None:
        self._store = store
        self._record = record
        self._decoder = decoder
        self._not_served = key_of(record.key, "not served")

    def steps_over_key_frames(self, indices: list[int]) -> list[tuple[int, int]] | None:
        """Each step from one frame to the next that may run into a key frame without a seek.

        None if the video is not to be served.
        """
        path = [*self._record.requests, *sorted(set(indices))]  # in the order of decoding
        self._record.requests = path[-1:]
        if self._store.find(self._not_served) or (key_frames := self._key_frames()) is None:
            return None
        threads = self._record.options.get("num_ffmpeg_threads", 1) or 16  # 0 leaves it to FFmpeg
        steps = []
        for before, index in itertools.pairwise(path):
            key_frame = key_frames[max(0, bisect.bisect_right(key_frames, index) - 1)]
            if before < key_frame < before + _REORDERED_FRAMES + threads:
                steps.append((before, index))
        return steps

    def is_on_time(self, times: list[tuple[int, float]]) -> bool:
        """Whether each frame was shown when its index says, in the approximate seek mode.

        That mode takes the frame rate to be constant. Where it is not, the frame that an index
        gives depends on earlier requests, and the video is not served.
        """
        if self._record.options.get("seek_mode") != "approximate":
            return True
        metadata = self._decoder.metadata
        for index, seconds in times:
            place = (seconds - metadata.begin_stream_seconds) * metadata.average_fps
            if abs(place - index) > _ON_TIME_FRAMES:
                self._store.add(self._not_served)
                return False
        return True

    def check(self, steps: list[tuple[int, int]], pixels: dict[int, Any]) -> bool:
        """Whether a seek gives the same frames as these steps did. The cache keeps the answers."""
        for step in reversed(steps):  # the decoder must seek to go back
            is_same = False
            with suppress_in_script(RuntimeError):
                sought = _STOCK["get_frame_at"](self._decoder, step[1]).data
                is_same = torch.equal(sought, pixels[step[1]])
            if not is_same:
                self._store.add(self._not_served)
                return False
            self._store.add(key_of(self._record.key, "step", step))
        return True

    def _key_frames(self) -> Sequence[int] | None:
        """The key frames' indices, from the cache or from one scan.

        None if they cannot be known.
        """
        record = self._record
        key = key_of(record.key, "key frames")
        if record.key_frames is None and (entry := self._store.find(key)):
            record.key_frames = entry.facts
        if record.key_frames is None and not self._store.full:
            record.key_frames = []
            with suppress_in_script(Exception):
                record.key_frames = self._scan()
            self._store.add(key, record.key_frames)
        return record.key_frames or None

    def _scan(self) -> list[int]:
        """The indices of the key frames, which only a decoder in the exact seek mode knows."""
        decoder = self._decoder
        options = self._record.options
        if options.get("seek_mode", "exact") != "exact" or not is_open(decoder):
            decoder = object.__new__(VideoDecoder)
            stream_index = options.get("stream_index")
            _STOCK["__init__"](decoder, self._record.what_to_open(), stream_index=stream_index)
        return [int(index) for index in decoder._get_key_frame_indices()]
