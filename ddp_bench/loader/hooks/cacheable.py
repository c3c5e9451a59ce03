"""Tells from a sampled stack whether the decoded cache could serve that decode, and its size."""

import io
import itertools
import os
import traceback
from types import FrameType
from typing import Any

from ddp_bench.base.records.stacks import Cacheable
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.hooks.sites import called_at

_FRAMES = 8  # a decoder is among the innermost so many
_UNKNOWN_SIZE = Cacheable(0, 0)
_TENSOR_DECODERS = ("torchvision.io.image", "torchcodec.decoders._image_decoders")
_SAMPLE_BYTES = 2  # the cache keeps 16-bit audio as such, and any other as floats


def cacheable_decode(innermost: FrameType) -> Cacheable | None:
    """Describes the decode that a sampled stack is in. None if the cache does not serve it."""
    if called_at(innermost.f_code, innermost.f_lasti).endswith(("imread", "imdecode")):
        return _UNKNOWN_SIZE
    for frame, _ in itertools.islice(traceback.walk_stack(innermost), _FRAMES):
        module = str(frame.f_globals.get("__name__"))
        function = frame.f_code.co_name
        if module in _TENSOR_DECODERS:
            return _UNKNOWN_SIZE
        if size_of := _SIZES.get((module, function)) or _SIZES.get((module, None)):
            with suppress_in_script(AttributeError, KeyError, OSError, TypeError, ValueError):
                return size_of(frame.f_locals)
            return _UNKNOWN_SIZE  # it is still being opened, or has been closed
    return None


def _of_pillow(variables: dict[str, Any]) -> Cacheable | None:
    image = variables["self"]
    if image.format not in ("JPEG", "PNG"):
        return None
    in_memory = type(image.fp) is io.BytesIO
    encoded = len(image.fp.getvalue()) if in_memory else os.fstat(image.fp.fileno()).st_size
    return Cacheable(image.width * image.height * len(image.getbands()), encoded)


def _of_soundfile(variables: dict[str, Any]) -> Cacheable | None:
    recording = variables["self"]
    if recording.format == "WAV":
        return None
    sample_bytes = _SAMPLE_BYTES if recording.subtype == "PCM_16" else 8
    return Cacheable(recording.frames * recording.channels * sample_bytes, 0)


def _of_audio_decoder(variables: dict[str, Any]) -> Cacheable:
    metadata = variables["self"].metadata
    sample_bytes = _SAMPLE_BYTES if metadata.sample_format in ("s16", "s16p") else 4
    samples = metadata.duration_seconds * metadata.sample_rate * metadata.num_channels
    return Cacheable(round(samples * sample_bytes), 0)


def _of_video_decoder(variables: dict[str, Any]) -> Cacheable | None:
    if "seconds" in variables or "start_seconds" in variables:  # frames by time are not served
        return None
    metadata = variables["self"].metadata
    # The metadata's hash tells videos apart, so that the distinct ones can be counted.
    video = hash((metadata.num_frames, metadata.bit_rate, metadata.duration_seconds))
    return Cacheable(metadata.num_frames * metadata.width * metadata.height * 3, 0, video)


# For each decoder, the function that reads the size from its frame's local variables. The key is a
# module and a function, where None stands for any function.
_SIZES = {
    ("PIL.ImageFile", "load"): _of_pillow,
    ("soundfile", "_cdata_io"): _of_soundfile,
    ("torchcodec.decoders._audio_decoder", None): _of_audio_decoder,
    ("torchcodec.decoders._video_decoder", None): _of_video_decoder,
}
