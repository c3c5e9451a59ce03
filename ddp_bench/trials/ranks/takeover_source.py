"""What the script's source says about a request for a batch. Frames come innermost first."""

import ast
import functools
import inspect
import linecache
import os
import re
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Literal

from ddp_bench.loader.hooks.user_code import is_user_code, short_file_name

Purpose = Literal["training", "evaluation"]

_WORDS: dict[Purpose, re.Pattern[str]] = {
    "training": re.compile(r"train\w*|fit"),
    "evaluation": re.compile(r"val|valid(ate|ation)?|eval(uate|uation)?|test|dev|predict|sanity"),
}
_LOADER_CLASSES = ("DataLoader", "WebLoader")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def position(frames: Sequence[FrameType]) -> tuple[tuple[str, int], ...]:
    """Where the script is, leaving out generators such as a wrapper's `__iter__`."""
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _script_frames(frames))


def is_peek(frames: Sequence[FrameType]) -> bool:
    """Whether the script wants one batch: by `next` outside any loop, or by a loop that always
    breaks at once."""
    places = position(frames)
    if not places:
        return False
    loops = [node for file, line in places for node in _nodes_at(file, line) if _is_loop(node)]
    if any(_always_breaks(loop) and loop.lineno == places[0][1] for loop in loops):
        return True
    calls = (node.func for node in _nodes_at(*places[0]) if isinstance(node, ast.Call))
    return not loops and any(re.search(r"\bnext$|__next__$", ast.unparse(call)) for call in calls)


def purpose(frames: Sequence[FrameType]) -> Purpose | None:
    """Tells training from evaluation by the nearest name that says which. None if none does.

    That is a variable in the script's current lines, as in `for batch in val_loader`, or else the
    name of a function, which may be a framework's.
    """
    texts = []
    script = _script_frames(frames)[:2]
    for frame in frames:
        if frame in script:
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            # In a caller's `best_val = run(train_loader)`, only the right side counts.
            texts.append(line if frame is script[0] else line.split(" = ", 1)[-1])
        if _is_test(frame):
            break
        texts.append(frame.f_code.co_name)
    return purpose_of(texts)


def purpose_of(texts: Iterable[str]) -> Purpose | None:
    """The purpose named by the first of these texts that names exactly one."""
    for text in texts:
        # A loader's arguments do not count: `DataLoader(train_set)` may only compute a mean.
        names = re.split(r"""#|["']|Loader\(""", text)[0]
        # Split both snake_case and camelCase into words.
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", names).lower())
        found = [kind for kind, pattern in _WORDS.items() if any(map(pattern.fullmatch, words))]
        if len(found) == 1:
            return found[0]
    return None


def loader_calls(files: Iterable[str]) -> dict[str, str]:
    """The source of each statement in these files that builds a loader, by `file.py:line`."""
    found = {}
    for file in files:
        for node in _nodes(file):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_LOADER_CLASSES):
                lines = linecache.getlines(file)[node.lineno - 1 : node.end_lineno]
                found[f"{short_file_name(file)}:{node.lineno}"] = "".join(lines)
    return found


def _script_frames(frames: Sequence[FrameType]) -> list[FrameType]:
    """The frames of the user's code, without generator functions such as a wrapper's `__iter__`."""
    return [
        frame
        for frame in frames
        if is_user_code(frame)
        and (not frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name[0] == "<")
    ]


def _is_test(frame: FrameType) -> bool:
    """Whether it is a pytest function, whose name and callers say nothing about evaluation."""
    file = os.path.basename(frame.f_code.co_filename)
    return file.startswith("test_") and frame.f_code.co_name.startswith("test_")


def _is_loop(node: ast.AST) -> bool:
    return isinstance(node, _LOOPS)


def _always_breaks(loop: ast.AST) -> bool:
    """Whether it is a `for` loop that ends in `break`, and so takes only one item."""
    if not isinstance(loop, ast.For) or not isinstance(loop.body[-1], ast.Break):
        return False
    return not any(isinstance(node, ast.Continue) for node in ast.walk(loop))


def _nodes_at(file: str, line: int) -> list[ast.stmt | ast.expr]:
    """The statements and expressions that span this line."""
    return [node for node in _nodes(file) if node.lineno <= line <= (node.end_lineno or 0)]


@functools.cache
def _nodes(file: str) -> list[ast.stmt | ast.expr]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was imported
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
