"""Where generated images and the indexes of image folders are kept."""

import hashlib
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

from ddp_bench.base.errors import UserError
from ddp_bench.base.suppression import suppress

T = TypeVar("T")


def cache_folders() -> list[Path]:
    """The user's cache folder, then a fallback in the temp folder. Neither need exist."""
    folders = [platformdirs.user_cache_path("ddp_bench")]
    with suppress(OSError):  # no usable temp folder
        spare = Path(tempfile.gettempdir()) / f"ddp_bench-{os.getuid()}"
        if not spare.exists() or spare.lstat().st_uid == os.getuid():
            folders.append(spare)
    return folders


def write_to_cache(what: str, write: Callable[[Path], T]) -> T:
    """Calls `write` with each cache folder in turn, until one is neither read-only nor full."""
    failures = []
    for folder in cache_folders():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return write(folder)
        except OSError as error:
            failures.append(f"{folder} ({error.strerror or error})")
    raise UserError(
        f"Cannot write {what} to {' or '.join(failures)}: "
        "free some space, or set XDG_CACHE_HOME to a writable folder."
    )


def absolute(root: Path) -> Path:
    """The folder's one true path, with `~` and links resolved."""
    return Path(os.path.realpath(os.path.expanduser(root)))


def index_path(cache: Path, root: Path) -> Path:
    """Where the index of the folder `root` is kept in this cache folder."""
    # Nodes that share a home folder may hold different files at one path, such as /scratch.
    key = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{absolute(root)}"))
    return cache / "indexes" / f"{key.hexdigest()[:24]}.npy"


def saved_index(root: Path) -> Path | None:
    """The folder's saved index, if any.

    It takes the newest, since a read-only cache keeps old ones.
    """
    paths = [index_path(cache, root) for cache in cache_folders()]
    return max(filter(os.path.isfile, paths), key=os.path.getmtime, default=None)
