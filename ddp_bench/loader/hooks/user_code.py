"""Tells the user's own code from libraries, and names a place in it as `train.py:88`.

The folder that a file lies in does not settle which it is: clusters put libraries on `PYTHONPATH`,
and container images install the user's project into site-packages. So the installer's own records
decide. A library is the standard library, PyTorch, this package, or a file that an installed
distribution lists as its own. All other code is the user's, and so is an installed distribution
that is the user's project: one that was installed from a folder, as by `pip install .`, or one that
needs torch and holds the script that is running.

The stack sampler calls this module from a signal handler, so nothing here imports lazily, and each
file is looked up only once.
"""

import functools
import itertools
import os
import re
import sys
import sysconfig
from importlib.metadata import Distribution, distributions
from pathlib import Path
from types import CodeType, FrameType, FunctionType

from ddp_bench.base.location import PACKAGE_FOLDER

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
# These are often built from source, which would make them look like the user's project.
_PYTORCH_PACKAGES = ("torch", "torchvision", "torchaudio", "torchcodec", "torchdata")
# Every package may have files of these names, so the name alone does not say where one is.
_COMMON_FILE_NAMES = ("__init__.py", "__main__.py")
_REQUIRES_TORCH = re.compile(r"^Requires-Dist: torch(?![\w.-])(?!.*\bextra\b)", re.MULTILINE)


def is_user_code(frame: FrameType) -> bool:
    """Whether a stack frame is running the user's own code."""
    return is_users_file(frame.f_code.co_filename)


def is_users(code: CodeType) -> bool:
    """Whether a function's code is the user's own."""
    return is_users_file(code.co_filename)


@functools.lru_cache(4096)
def is_users_class(kind: type) -> bool:
    """Whether a class was defined by the user's own code."""
    if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
        return is_users_file(file)
    # A class without a file is built in, or comes from a notebook. Its methods tell which.
    methods = (member for member in vars(kind).values() if type(member) is FunctionType)
    return any(is_users(method.__code__) for method in methods)


@functools.lru_cache(4096)
def is_users_file(path: str) -> bool:
    """Whether a source file, as `co_filename` or `__file__` gives it, is the user's own."""
    if path.startswith("<"):  # from `python -c`, a prompt or a notebook, unless it is frozen
        return not path.startswith("<frozen")
    if not path.endswith(".py") and "ipykernel" not in path:  # compiled, or an installed launcher
        return False
    file = Path(os.path.abspath(path))
    if _is_always_a_library(file):
        return False
    import_folders = set(map(os.path.abspath, sys.path))
    for part in (file, *file.parents):
        folder = part.parent
        searched = folder.name in _INSTALL_FOLDERS or str(folder) in import_folders
        if searched and _is_installed_library(folder, part.name.removesuffix(".py")):
            return False
    return True


def file_and_line(frame: FrameType) -> str:
    """The place that a frame is at, as `train.py:88` or `augment/__init__.py:57`."""
    code = frame.f_code
    return f"{short_file_name(code.co_filename)}:{frame.f_lineno or code.co_firstlineno}"


def short_file_name(path: str) -> str:
    """A file's base name, with its folder where the base name alone would say nothing."""
    folder, name = os.path.split(path)
    if name in _COMMON_FILE_NAMES:
        return os.path.join(os.path.basename(folder), name)
    return name


def is_same_place(typed: str, place: str) -> bool:
    """Whether the `FILE:LINE` that a person typed means `place`, which `file_and_line` made.

    The person may have given more of the file's path than `place` has, or less.
    """
    shorter, longer = sorted((os.path.normpath(typed), place), key=len)
    return f"{os.sep}{longer}".endswith(f"{os.sep}{shorter}")


def _is_always_a_library(file: Path) -> bool:
    """Whether the file is part of the standard library, of PyTorch or of this package."""
    # Outside a virtual environment, site-packages lies in the standard library's folder.
    if file.is_relative_to(_STANDARD_LIBRARY) and _INSTALL_FOLDERS.isdisjoint(file.parts):
        return True
    folders = [PACKAGE_FOLDER]
    for name in _PYTORCH_PACKAGES:
        folders += getattr(sys.modules.get(name), "__path__", ())
    return any(map(file.is_relative_to, folders))


@functools.cache
def _is_installed_library(folder: Path, top_level_name: str) -> bool:
    """Whether a library that is installed in `folder` owns this package or module in it."""
    # Most packages have their distribution's name, which spares reading every list of files.
    named_alike = distributions(name=top_level_name, path=[str(folder)]) if top_level_name else ()
    others = (each for each in distributions(path=[str(folder)]) if _lists(each, top_level_name))
    for owner in itertools.chain(named_alike, others):
        # A build leaves an .egg-info, which has no METADATA, in the project's own checkout too.
        if folder.name in _INSTALL_FOLDERS or owner.read_text("METADATA"):
            return not _is_users_project(owner, folder)
    return False


def _lists(distribution: Distribution, top_level_name: str) -> bool:
    """Whether the distribution installed this package or module.

    `Distribution.files` would take seconds, since it looks for each file on the disk.
    """
    files = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
    lines = f"\n{files}\n"
    return any(f"\n{top_level_name}{ending}" in lines for ending in ("/", ".py,", "\n"))


def _is_users_project(distribution: Distribution, folder: Path) -> bool:
    """Whether an installed distribution is the user's project, and not a library that it uses."""
    from_a_folder = '"dir_info"' in (distribution.read_text("direct_url.json") or "")
    # A conda package keeps the record of the folder in which it was built.
    if from_a_folder and (distribution.read_text("INSTALLER") or "").strip() != "conda":
        return True
    if not sys.argv or not _REQUIRES_TORCH.search(distribution.read_text("METADATA") or ""):
        return False  # a program that needs no torch, such as pytest, only runs the user's code
    script = os.path.relpath(os.path.abspath(sys.argv[0]), folder)
    return f"\n{script}," in "\n" + (distribution.read_text("RECORD") or "")
