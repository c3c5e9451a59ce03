"""Tells the user's own code from libraries."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType

from ddp_bench.base.location import PACKAGE_FOLDER

_OURS = f"{PACKAGE_FOLDER}{os.sep}"
_NOT_USER_CODE = (_OURS, sysconfig.get_path("stdlib") + os.sep, "<frozen")


def is_user_code(frame: FrameType) -> bool:
    return _is_user_file(frame.f_code.co_filename)


def file_and_line(frame: FrameType) -> str:
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno or code.co_firstlineno}"


@functools.lru_cache(4096)
def _is_user_file(path: str) -> bool:
    script = path.endswith(".py") or path.startswith("<") or "ipykernel" in path
    installed = "site-packages" in path or "dist-packages" in path
    if not script or installed or path.startswith(_NOT_USER_CODE):
        return False
    packages = (root for root in sys.path[1:] if path.startswith(f"{root}{os.sep}"))
    return not any(os.path.dirname(path) != root and _holds_libraries(root) for root in packages)


@functools.cache
def _holds_libraries(folder: str) -> bool:
    """As a folder does that `pip install --target` has filled."""
    return any(Path(folder).glob("*.dist-info"))
