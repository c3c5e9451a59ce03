"""Names the place that a stack is at: the user's own line, and the transform or call under it."""

import dis
import functools
import itertools
import traceback
from types import CodeType, FrameType

from ddp_bench.base import _compat
from ddp_bench.base.records.stacks import COLLATING, DECODING, GARBAGE, OTHER, Part, Site
from ddp_bench.base.signals import OurHandler
from ddp_bench.loader.hooks.user_code import file_and_line, is_user_code

# The functions, by module and name, that say what part of a loader a stack is in. The innermost one
# counts.
_PARTS: dict[tuple[str, str], Part] = {
    _compat.FETCHING: "dataset",
    ("ddp_bench.trials.measure.sample_reader", "_fetch"): "dataset",
    ("ddp_bench.loader.hooks.recorder", "__call__"): "collate",
    ("ddp_bench.trials.measure.sample_reader", "_collate"): "collate",
    _compat.DRAWING: "sampler",
    ("ddp_bench.loader.resizable.indices", "_draw"): "sampler",
    ("ddp_bench.job.in_rank.monitor", "waiting_for"): "wrapper",
}
# A stack that reaches one of these modules first is in torch's own work, or in ours.
_MACHINERY = (
    "torch.utils.data.dataloader",
    _compat.WORKER_MODULE,
    "torchdata.stateful_dataloader.stateful_dataloader",
    "torchdata.stateful_dataloader.worker",
    "ddp_bench.loader.resizable.",
    "ddp_bench.job.in_rank.",
    "ddp_bench.trials.measure.sample_reader",
    "ddp_bench.trials.measure.breakdown",
    "ddp_bench.checks.compare.reader",
)
# A stack is decoding if it is in one of these functions, modules or calls.
_DECODERS = {
    ("PIL.Image", "open"),
    ("PIL.ImageFile", "load"),
    ("torchvision.datasets.folder", "pil_loader"),
    ("soundfile", "read"),
    ("ddp_bench.trials.datasets.image_file", "read_rgb"),
    ("ddp_bench.trials.datasets.image_tensor", "read_tensor"),
    ("ddp_bench.trials.datasets.pipelines.tensor", "decode"),
}
_DECODING_MODULES = ("torchcodec.decoders.", "ddp_bench.loader.decoded.")
_DECODING_CALLS = ("imread", "imdecode", "read_image", "decode_image", "decode_jpeg", "decode_png")
_HANDLER_DEPTH = 8  # our signal handler is never further up the stack than this
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def on_collection(phase: str, info: dict[str, int]) -> None:
    """For `gc.callbacks`. A sample that falls due during a collection is taken in here."""


def outside_our_handler(frame: FrameType) -> FrameType:
    """The frame that our signal handler interrupted, if the stack is in that handler."""
    for each, _ in itertools.islice(traceback.walk_stack(frame), _HANDLER_DEPTH):
        if each.f_code is OurHandler.__call__.__code__ and each.f_back:
            frame = each.f_back
    return frame


def site_of(innermost: FrameType) -> Site | None:
    """Names the place that a stack is at.

    None unless it is in a loader's dataset, collate function, sampler or wrapper.
    """
    frames: list[FrameType] = []  # innermost first
    frame = innermost.f_back if _is_entering(innermost) else innermost
    while frame and (key := (_module(frame), frame.f_code.co_name)) not in _PARTS:
        if key[0].startswith(_MACHINERY):
            return None
        frames.append(frame)
        frame = frame.f_back
    if frame is None:
        return None
    part = _PARTS[key]
    if innermost.f_code is on_collection.__code__:
        return Site(part, GARBAGE)
    own = next((number for number, each in enumerate(frames) if is_user_code(each)), None)
    if own is None:
        return Site(part, COLLATING if part == "collate" else _library_work(frames))
    # Split the stack at the user's innermost frame, and name the call that it is making.
    called = frames[:own]
    callers = frames[own:]
    call = _library_name(called[-1]) if called else called_at(callers[0].f_code, callers[0].f_lasti)
    stage = DECODING if call.endswith(_DECODING_CALLS) else _stage(called)
    function = _name(next((f for f in callers if f.f_code.co_name not in _COMPREHENSIONS), frame))
    if not stage:
        stage = f"{call} in {function}" if call else function
    return Site(part, stage, file_and_line(callers[0]))


def _is_entering(frame: FrameType) -> bool:
    """Whether a frame has only just been entered, and so has spent no time yet.

    Python handles pending signals at that point.
    """
    return frame.f_lasti <= 0 or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RESUME"


def _stage(frames: list[FrameType]) -> str | None:
    """Names the stage that library frames are in: decoding, or the innermost callable object.

    A transform is a callable object in any library.
    """
    for frame in frames:
        name = frame.f_code.co_name
        in_decoder = (_module(frame), name) in _DECODERS or name in _DECODING_CALLS
        if in_decoder or _module(frame).startswith(_DECODING_MODULES):
            return DECODING
    for frame in frames:
        code = frame.f_code
        if code.co_name in ("__call__", "forward") and code.co_varnames[:1] == ("self",):
            return type(frame.f_locals.get("self")).__name__
    return None


def _library_work(frames: list[FrameType]) -> str:
    """Names a stack that has none of the user's code.

    The name is the call from the dataset's library into another, or else its innermost function.
    """
    inward = [
        frame
        for frame in reversed(frames)
        if not _module(frame).startswith("torch.utils.data")
        and frame.f_code.co_name not in _COMPREHENSIONS
    ] or frames[::-1]
    if not inward:
        return OTHER
    other = (frame for frame in inward if _package(frame) != _package(inward[0]))
    return _stage(frames) or _library_name(next(other, inward[-1]))


@functools.lru_cache(1024)
def called_at(code: CodeType, offset: int) -> str:
    """The dotted name that this instruction calls. A C function has no frame to name it."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    if not (before and "CALL" in before[-1].opname and hasattr(before[-1], "positions")):
        return ""  # Python 3.10 has no positions
    # The loads that make up the name begin at the same place in the source as the call.
    starts = [getattr(each, "positions")[::2] for each in before]  # noqa: B009
    names = (
        each.argval
        for each, start in zip(before, starts, strict=True)
        if start == starts[-1] and each.opname.startswith("LOAD") and "CONST" not in each.opname
    )
    parts = [name for name in dict.fromkeys(names) if isinstance(name, str)]
    return ".".join(parts).removeprefix("self.")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _library_name(frame: FrameType) -> str:
    return f"{_package(frame)}.{_name(frame)}"


def _name(frame: FrameType) -> str:
    """The name of a frame's function, or of its class where that is a callable object."""
    code = frame.f_code
    name = getattr(code, "co_qualname", None)
    if name is None and code.co_name in ("__call__", "forward") and "self" in code.co_varnames:
        name = type(frame.f_locals.get("self")).__name__  # Python 3.10
    short = str(name or code.co_name).rpartition("<locals>.")[2]
    return short.removesuffix(".__call__").removesuffix(".forward")
