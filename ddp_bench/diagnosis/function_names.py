"""Which function to blame for a moment of a sample's time: the innermost of the user's own."""

import os
import site
import sysconfig
from collections.abc import Collection
from types import CodeType, FrameType

READING, DECODING, COLLATING = "reading", "decoding", "collating"

_LIBRARIES = (
    "<frozen",
    *(folder + os.sep for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())),
    site.getusersitepackages() + os.sep,
)
_STAGES = {
    ("torchvision.io.image", "read_file"): READING,
    ("torchvision.io.image", "read_image"): DECODING,
    ("torchvision.io.image", "decode_image"): DECODING,
    ("torchvision.io.image", "decode_jpeg"): DECODING,
    ("torchvision.io.image", "decode_png"): DECODING,
    ("torchvision.datasets.folder", "pil_loader"): DECODING,
    ("ddp_bench.datasets.image_file", "read_rgb"): DECODING,
    ("ddp_bench.datasets.image_file", "_to_rgb"): DECODING,
    ("ddp_bench.datasets.image_tensor", "read_tensor"): DECODING,
    ("ddp_bench.datasets.pipelines.tensor", "decode"): DECODING,
    ("torchcodec.decoders._image_decoders", "decode_image"): DECODING,
    ("torchcodec.decoders._image_decoders", "decode_jpeg"): DECODING,
    ("torchcodec.decoders._image_decoders", "decode_png"): DECODING,
}
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def blame(frame: FrameType, own_packages: Collection[str]) -> str | None:
    """`own_packages` count as the user's code even where they are installed as libraries."""
    called: list[FrameType] = []  # the library frames within the user's, innermost first
    for caller in _sample_frames(frame):
        if stage := _STAGES.get((_module(caller), caller.f_code.co_name)):
            return stage
        installed = caller.f_code.co_filename.startswith(_LIBRARIES)
        if installed and _package(caller) not in own_packages:
            called.append(caller)
        elif called and caller.f_code.co_name in _ENTRY_POINTS:  # whose name alone says little
            return f"{_package(called[-1])}.{_name(called[-1])} in {_name(caller)}"
        else:
            return _name(caller)
    entries = [caller for caller in called if caller.f_code.co_name in _ENTRY_POINTS]
    return _name(entries[0] if entries else called[-1]) if called else None


def lambda_name(code: CodeType) -> str:
    return f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"


def _sample_frames(innermost: FrameType) -> list[FrameType]:
    frames = []
    # Python handles a signal on entering a function, which has then spent nothing yet.
    frame = innermost.f_back if innermost.f_lasti <= 0 else innermost
    while frame and _module(frame) != "ddp_bench.diagnosis.sample_reader":
        ours = _module(frame).startswith("ddp_bench.diagnosis.")
        if not ours and frame.f_code.co_name not in _COMPREHENSIONS:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _name(frame: FrameType) -> str:
    code = frame.f_code
    if code.co_name == "<lambda>":
        return lambda_name(code)
    return str(getattr(code, "co_qualname", code.co_name)).rpartition("<locals>.")[2]
